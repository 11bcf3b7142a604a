import pytest

from ddpkernel.runner.check import Tolerance, differences


def out(text, name="stdout"):
    return [{"output_type": "stream", "name": name, "text": text}]


def shown(**data):
    return [
        {
            "output_type": "display_data",
            "data": {key.replace("_", "/"): value for key, value in data.items()},
        }
    ]


def compare(old, new):
    old, new = (out(x) if isinstance(x, str) else x for x in (old, new))
    return "\n".join(differences(old, new, (0, 1, 2), Tolerance()))


WARNING = "[ranks 0-1] UserWarning: old\n[ranks 0-1] api\n[ranks 0-1]   at cell {}, line 1: f()\n"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("loss 0.2500001, 1e-9.\n", "loss 0.25, -2e-9.\n"),
        ("tensor([ 1.0000, nan])\n", "tensor([0.999999, nan])\n"),
        ("0.25\n", "[ranks 0-1] 0.25\n[rank 2] 0.2500001\n"),
        ("<A at 0x7f001234>\n", "<A at 0x5600abcd>\n"),
        ("took 1.5 s at 2026-01-02 03:04:05\n", "took 950 ms at 2027-01-02 13:04:59\n"),
        ("1 min 30 s, 0.25 sec/step, 31.0it/s\n", "2 min 5.5 s, 0.3 sec/step, 29.5it/s\n"),
        ("3it [00:01, 2.5it/s]\nTraining ━━━━━╸━━  62% 0:00:03\n", ""),
        ("Wall time: 1 s\n", "[rank 0] Wall time: 2 ms\n[ranks 1-2] Wall time: 3 ms\n"),
        (out("100%|##| 2/2 [00:01]\n", "stderr"), []),
        (out(WARNING.format(1), "stderr"), out(WARNING.format(2), "stderr")),
        (out(WARNING.format(1), "stderr"), []),
        (out("a\nb\n"), out("a\n") + out("b\n")),
        (
            shown(text_plain="<Figure>", image_png="AA"),
            shown(text_plain="<Figure>", image_png="BB"),
        ),
    ],
)
def test_what_is_the_same(old, new):
    assert compare(old, new) == ""


@pytest.mark.parametrize(
    ("old", "new", "report"),
    [
        ("0.25\n", "[ranks 0-1] 0.25\n[rank 2] 0.26\n", "on rank 2:\n- 0.25\n+ 0.26"),
        ("10000000\n", "10000001\n", "on ranks 0-2:\n- 10000000\n+ 10000001"),
        ("1.0\n", "nan\n", "- 1.0\n+ nan"),
        ("mean 0.5 min 0.1\n", "mean 9.5 min 0.1\n", "+ mean 9.5 min 0.1"),
        ("loss=0.2 ms=12ms\n", "loss=9.7 ms=12ms\n", "+ loss=9.7 ms=<ignored>"),
        ("loss 0.2 (31.0it/s)\n", "loss nan (31.0it/s)\n", "+ loss nan (<ignored>)"),
        ("━━━━━ acc 0.9 ━━━━━\n", "━━━━━ acc 0.1 ━━━━━\n", "acc 0.1 ━━━━━"),
        ("|acc|95%|\n", "|acc|12%|\n", "+ |acc|12%|"),
        ("1.0\n", "-1.0\n", "- 1.0\n+ -1.0"),
        ("v1.10.0\n", "v1.1.0\n", "+ v1.1.0"),
        ("a\nb 1.0\n", "a\nnew\nb 1.0000001\n", "on ranks 0-2:\n+ new"),
        ("[rank 0] a\n", "[rank 1] a\n", "on rank 0:\n- a\non rank 1:\n+ a"),
        (
            [],
            out(WARNING.format(1), "stderr"),
            "on ranks 0-1:\n+ new warning: UserWarning: old api",
        ),
        (
            out("[rank 1]\n") + shown(text_plain="1", text_html=""),
            out("[rank 1]\n") + shown(text_plain="2"),
            "on rank 1:\n- 1\n+ 2",
        ),
        (
            shown(text_plain="<HTML object>", text_html="yes"),
            shown(text_plain="<HTML object>", text_html="no"),
            "- yes\n+ no",
        ),
    ],
)
def test_what_differs(old, new, report):
    assert compare(old, new).endswith(report)


def test_a_baseline_whose_comparison_left_the_first_rank_out_still_passes():
    said = "x differs on ranks {}, in 1 of 2 values\n".format
    assert not compare(said("1-2"), said("0-2"))
    assert compare(said("0-2"), said("1-2")) and compare(said("1-2"), said("0,2"))
