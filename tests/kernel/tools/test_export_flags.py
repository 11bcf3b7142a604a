from notebook_runs import attempt, run, write

TORCHRUN = (
    "torchrun",
    "--rdzv-backend",
    "c10d",
    "--rdzv-endpoint",
    "127.0.0.1:0",
    "--local-addr",
    "127.0.0.1",
)


def test_an_exported_script_takes_flags_runs_scripts_and_sets_variables_in_time(tmp_path):
    (tmp_path / "helper.py").write_text("import sys; doubled = 2 * lr, sys.argv[1:]")
    write(
        tmp_path / "n.ipynb",
        "import os\nos.environ['OMP_NUM_THREADS'] = '1'",
        ("lr, batch_size = 0.1, 8\nname: str = 'a'\nfast = False", "parameters"),
        "%run -i helper 'two words'\nimport torch\nprint(doubled, batch_size, repr(name), fast, torch.get_num_threads())",
    )
    run("ddpkernel", "export", "n.ipynb", "-o", "n.py", cwd=tmp_path)
    flags = ("--lr", "0.5", "--batch-size=4", "--name", "7", "--fast")
    printed = run(*TORCHRUN, "n.py", *flags, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert printed == "(1.0, ['two words']) 4 '7' True 1\n"
    status, said = attempt(*TORCHRUN, "n.py", "--rate", "1", cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert status and "unrecognized arguments: --rate" in said
