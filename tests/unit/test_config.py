import pytest

from ddpkernel import config
from ddpkernel.protocol.errors import UsageError


def flags(text):
    return config.resolve(config.flag_layer(text.split(), "%ddp start"))


@pytest.mark.parametrize("text", ["-n 4", "-n4", "-n=4", "--ranks 4", "--ranks=4", "-n 2 -n 4"])
def test_ways_to_give_a_value(text):
    assert flags(text).ranks == 4


def test_switches_and_sizes():
    settings = flags("--check --no-live --keep_going=yes --output-limit 2.5kB --backend GLOO")
    assert settings == config.Settings(
        backend="gloo", check=True, keep_going=True, live=False, output_limit=2500
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("--backed gloo", "Did you mean --backend"),
        ("4", "Did you mean -n 4"),
        ("-n", "needs a value"),
        ("-n --check", "needs a value"),
        ("-n 0", "from 1 up"),
        ("-n -2", "from 1 up"),
        ("-n 2.5", "whole number"),
        ("--backend mpi", "auto, nccl or gloo"),
        ("--no-ranks", "no option"),
        ("--output-limit 5", "from 1kB"),
    ],
)
def test_bad_flags(text, cause):
    with pytest.raises(UsageError, match=cause):
        flags(text)


def test_the_environment():
    layer = config.environment_layer({"DDPKERNEL_RANKS": ' "3"\r', "DDPKERNEL_BACKEND": ""})
    assert config.resolve(layer) == config.Settings(ranks=3)
    with pytest.raises(UsageError, match="Did you mean DDPKERNEL_RANKS"):
        config.environment_layer({"DDPKERNEL_RANK": "3"})
    with pytest.raises(UsageError, match="DDPKERNEL_LIVE is 'maybe'"):
        config.resolve(config.environment_layer({"DDPKERNEL_LIVE": "maybe"}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ddpkernel_config.json", '{\r\n"DDPKernel": {"ranks": 3, "live": false}}'),
        ("jupyter_config.py", "c.DDPKernel.ranks = 3\r\nc.DDPKernel.live = False"),
    ],
)
def test_files_as_editors_save_them(tmp_path, monkeypatch, name, text, encoding):
    monkeypatch.setenv("JUPYTER_CONFIG_DIR", str(tmp_path))
    (tmp_path / name).write_bytes(text.encode(encoding))
    if name.endswith(".py") and encoding == "utf-16":  # Python itself can't read that
        with pytest.raises(UsageError, match=f"{name} can't be read"):
            config.file_layer()
    else:
        assert config.resolve(config.file_layer()) == config.Settings(ranks=3, live=False)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{", "can't be read"), ('{"DDPKernel": {"rank": 3}}', "Did you mean ranks")],
)
def test_bad_files(tmp_path, monkeypatch, text, cause):
    monkeypatch.setenv("JUPYTER_CONFIG_DIR", str(tmp_path))
    (tmp_path / "ddpkernel_config.json").write_text(text)
    with pytest.raises(UsageError, match=cause):
        config.file_layer()
