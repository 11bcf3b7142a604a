import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpkernel import config
from ddpkernel.cluster.services import Services
from ddpkernel.protocol.environment import carried_over, interface_environment, rank_environments
from ddpkernel.protocol.errors import UsageError
from ddpkernel.protocol.hostlists import share
from ddpkernel.protocol.hosts import Hello
from ddpkernel.protocol.network import Route, address_for_collectives, choose_route
from ddpkernel.protocol.placement import Gpu, Inventory, Offer, place_on_hosts
from ddpkernel.protocol.store import Query, Table


def cluster_request(*words, weaker=()):
    layer = config.flag_layer(words, "%ddp start")
    settings = config.resolve(layer, config.flag_layer(weaker, "the kernelspec"))
    config.check_options(layer, settings)
    return config.cluster_request_of(settings)


@pytest.mark.parametrize(
    "text", ["A:4,me@b.x:2", "A:4, me@b.x:2", "A:4 me@b.x:2", "A,A:3,me@b.x:2,"]
)
def test_host_lists(text):
    found = cluster_request("--hosts", *text.split())
    assert (found.target.launcher, found.target.hosts) == ("ssh", ("A", "me@b.x"))
    assert (found.slots, found.ranks) == ((4, 2), 6)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "a slots=4\nb slots=2\n",
        "# rack 1\r\n a\tslots = 4 max_slots=8 # big\r\n\r\nb max-slots=2\r\nc slots=0",
        "a\na\nb\nb\na\na",
        "a:4\rb:2",
    ],
)
def test_hostfiles(tmp_path, text, encoding):
    (tmp_path / "Hosts").write_bytes(text.encode(encoding))
    found = cluster_request("--hostfile", str(tmp_path / "Hosts"), weaker=["--hosts", "z"])
    assert (found.target.hosts, found.slots) == (("a", "b"), (4, 2))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--hosts=-oProxyCommand=x"], "host names"),
        (["--hosts", "a;id"], "host names"),
        (["--hosts", "$(id)"], "host names"),
        (["--hosts", "a:four"], "host names"),
        (["--hosts", ",".join(f"n{i}" for i in range(300))], "1 to 256 hosts"),
        (["--hosts", "a:2", "-n", "3"], "3 ranks were asked for, and the hosts have 2 slots"),
        (["--hosts", "a", "--hostfile", "f"], "Keep one"),
        (["--hostfile", "/no/such"], "/no/such can't be read"),
        (["--hostfile", __file__], "line 1 is 'import pytest'"),
        (["--launcher", "ssh"], "needs --hosts"),
        (["--nodes", "2"], "is for --launcher slurm"),
        (["--launcher", "slurm", "--hosts", "a"], "is for --launcher ssh"),
        (["--launcher", "slurm", "--time", "1\n#SBATCH"], "one line"),
        (["--hosts", "a", "--env", "A B;"], "names, such as"),
        (["--hosts", "a", "--env", "SEED=1,HF_TOKEN"], "HF_TOKEN could be part of a value"),
        (["--hosts", "a", "--host-timeout", "1"], "from 2 to"),
    ],
)
def test_bad_options(words, cause):
    with pytest.raises(UsageError, match=cause):
        cluster_request(*words)


def test_options_for_another_launcher_may_wait_in_weaker_layers():
    assert cluster_request(
        "--launcher", "local", weaker=["--hosts", "a", "--partition", "p"]
    ).target.local


def test_variables():
    chosen = cluster_request(
        "--hosts", "a", "--env", "A,", "W_*", "--env", "G=0,1,S=x"
    ).target.variables
    mine = {"A": "1", "B": "2", "W_1": "3", "NCCL_DEBUG": "4", "CUDA_VISIBLE_DEVICES": "5"}
    expected = {"A": "1", "W_1": "3", "NCCL_DEBUG": "4", "G": "0,1", "S": "x"}
    assert carried_over(mine, chosen) == expected


@pytest.mark.parametrize("between", [[], ["--env"]])
def test_a_value_ends_with_its_word(between):
    found = cluster_request("--hosts", "a", "--env", "SUBSYS=INIT,NET", *between, "HF_TOKEN")
    assert found.target.variables == ("SUBSYS=INIT,NET", "HF_TOKEN")


def test_a_name_that_means_loopback_is_no_address(monkeypatch):
    monkeypatch.setattr("socket.gethostbyname", lambda name: "127.0.1.1")
    with pytest.raises(UsageError, match="no other host can reach"):
        Services(None, cluster_request("--hosts", "a", "--address", "box").target)


@given(st.lists(st.none() | st.integers(1, 5), min_size=1, max_size=5), st.integers(1, 20))
def test_ranks_are_shared_out_and_contiguous(slots, ranks):
    if None not in slots and sum(slots) < ranks:
        with pytest.raises(UsageError):
            share(slots, ranks)
        return
    counts = share(slots, ranks)
    assert all(count <= (most or ranks) for count, most in zip(counts, slots, strict=True))
    offers = [Offer(str(at), Inventory(), count) for at, count in enumerate(counts)]
    found = rank_environments(place_on_hosts(offers, "auto", "fork"), ("m", 1), "run", False)
    names = ("GROUP_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    used = enumerate(filter(None, counts))
    expected = [(host, local, count) for host, count in used for local in range(count)]
    assert [tuple(int(values[name]) for name in names) for values in found] == expected
    assert len(expected) == ranks


def machine(name, count):
    return Inventory(
        tuple(Gpu(f"GPU-{name}{at}") for at in range(count)), accelerator="cuda", backend="nccl"
    )


def test_nccl_needs_a_gpu_for_each_rank_on_every_host():
    a, b = Offer("a", machine("a", 2), None), Offer("b", machine("b", 1), None)
    placement = place_on_hosts([a, b], "auto", "fork")
    assert placement.backend == "nccl"
    assert [(s.host, s.device) for s in placement.rank_slots] == [(0, "cuda:0"), (0, "cuda:1"), (1, "cuda:0")]  # fmt: skip
    for other, cause in [(b._replace(ranks=2), "n host b"), (a._replace(host="c"), "one machine")]:
        placement = place_on_hosts([a, other], "auto", "fork")
        assert placement.backend == "gloo" and cause in placement.notice
        with pytest.raises(UsageError, match=cause):
            place_on_hosts([a, other], "nccl", "fork")


def test_the_kernels_own_machine_uses_the_network_that_the_others_came_by():
    own = Hello("front", "172.17.0.1", "172.17.0.1", {"172.17.0.1": "docker0", "10.0.0.1": "ib0"})
    other = Hello("b", "10.0.0.1", "10.0.0.2", {"10.0.0.2": "ib1"})
    assert choose_route(own, [own, other]) == ("10.0.0.1", "ib0")
    assert choose_route(other, [own, other]) == ("10.0.0.2", "ib1")
    assert choose_route(other, [other]) == ("127.0.0.1", "lo")


@pytest.mark.parametrize(
    ("chosen", "address"), [("=ib0,ib1", "10.1.0.2"), ("^ib0", "10.0.0.2"), ("lost", "10.0.0.2")]
)
def test_hosts_are_watched_on_the_network_that_collectives_use(chosen, address):
    interfaces = {"10.0.0.2": "eth0", "10.1.0.2": "ib0"}
    hello = Hello("b", "10.0.0.1", "10.0.0.2", interfaces, {"NCCL_SOCKET_IFNAME": chosen})
    route = choose_route(hello, [hello, hello])
    assert address_for_collectives(hello, route, "nccl") == address
    assert address_for_collectives(hello, route, "gloo") == "10.0.0.2"


_WORDS = st.sampled_from([b"", b"1", b"2"])


@given(st.lists(st.tuples(st.sampled_from(["set", "add", "compare", "delete"]), _WORDS, _WORDS)))
def test_the_store_answers_as_torchs_does(steps):
    from torch.distributed import HashStore

    ours, theirs = Table(), HashStore()
    for verb, expected, value in steps:
        value = value or b"3"
        answer = ours.answer(Query(0, verb, ("k",), value, expected))[1]
        if verb == "set":
            theirs.set("k", value)
        elif verb == "add":
            assert int(answer) == theirs.add("k", int(value))
        elif verb == "compare":
            assert answer == theirs.compare_set("k", expected, value)
        else:
            assert answer == theirs.delete_key("k")
        assert ours.answer(Query(0, "check", ("k",)))[1] == theirs.check(["k"])


@pytest.mark.parametrize(
    ("names", "preset", "is_set"),
    [
        (["lo", "eth0", "docker0"], {}, False),
        (["eth0", "eth1", "ib0"], {}, False),
        (["eth0", "eth1"], {"NCCL_SOCKET_IFNAME": "eth1"}, False),
        (["eth0", "eth1"], {}, True),
    ],
)
def test_nccl_is_told_its_interface_only_where_it_would_have_to_guess(names, preset, is_set):
    hello = Hello(
        "b", "10.0.0.1", "10.0.0.2", {str(at): name for at, name in enumerate(names)}, preset
    )
    chosen = interface_environment(Route("10.0.0.2", "eth0"), hello, ())
    assert chosen == {"GLOO_SOCKET_IFNAME": "eth0"} | (
        {"NCCL_SOCKET_IFNAME": "=eth0"} if is_set else {}
    )
