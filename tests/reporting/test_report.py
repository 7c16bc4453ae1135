import base64
import csv
from html.parser import HTMLParser

import pytest

from metaopt.errors import UserError
from metaopt.reporting.report import write_report
from metaopt.reporting.runs import read_metrics

MARKUP = '"><script>alert(1)</script>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_a_report_over_runs_and_a_sweep(make_run, make_sweep, loss_score, tmp_path):
    provenance = {"command": f"metaopt {MARKUP}", "versions": {"torch": "2.11"}, "commit": "c0ffee", "data": None}
    run = make_run(config={"note": MARKUP}, scores={MARKUP: loss_score()}, provenance=provenance, error=MARKUP)
    killed = make_run("killed", status=None)
    sweep = make_sweep([{"validation": 0.5, "config": {"note": MARKUP}}], [MARKUP])
    before = set(tmp_path.rglob("*"))
    files = write_report([run, killed, sweep], tmp_path / "out")

    assert [file.name for file in files] == ["report.html", "report.md", "report.tex", "report.csv"]
    assert set(tmp_path.rglob("*")) - before == {tmp_path / "out", *files}
    page = Page(files[0])
    assert "script" not in page.tags
    assert all(part in page.text for part in (f"metaopt {MARKUP}", "torch 2.11", "c0ffee", "unfinished", "Best by"))
    pictures = [base64.b64decode(source.removeprefix("data:image/png;base64,")) for source in page.sources]
    assert [picture[:4] for picture in pictures] == [b"\x89PNG"] * 3
    assert "0.2500 ± 0.012" in files[1].read_text(encoding="utf-8")
    assert r"0.2500 $\pm$ 0.012" in files[2].read_text(encoding="utf-8")
    rows = list(csv.DictReader(files[3].read_text(encoding="utf-8").splitlines()))
    assert [(row["status"], row["final loss"], row["validation"]) for row in rows] == [
        ("finished", "0.25", ""),
        ("unfinished", "", ""),
        ("", "", "0.5"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "remedy"),
    [
        ("result.json", b'{"format": 1, "sta', "Restore"),
        ("result.json", b"\xff\x00\x80", "Restore"),
        ("result.json", b"[1]", "Restore"),
        ("result.json", b'{"format": 1, "status": "finished", "scores": {"a": {"final_loss": "low"}}}', "Restore"),
        ("result.json", b'{"format": 2}', "Upgrade"),
        ("details.json", b'{"format": 1, "methods": []}', "Restore"),
        ("details.json", b'{"format": 1, "methods": {}, "surface": {"x": [0], "y": [0], "loss": []}}', "Restore"),
        (
            "details.json",
            b'{"format": 1, "methods": {"a": {"tuning": {"metric": "error", "lr": [1], "value": []}}}}',
            "Restore",
        ),
        ("sweep.json", b"", "Restore"),
        ("metrics.jsonl", b'{"upd\n{"update": 2}\n', "Restore"),
        ("config.yaml", b"task: !!python/name:os.getcwd", "Restore"),
        ("config.yaml", b"", "Restore"),
    ],
)
def test_a_bad_file_is_named_before_anything_is_written(name, content, remedy, make_run, tmp_path):
    run = make_run()
    (run / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{remedy}"):
        write_report([run], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_bad_folders_are_refused(make_run, tmp_path):
    run = make_run()
    with pytest.raises(UserError, match=r"nowhere.*Name the folder"):
        write_report([tmp_path / "nowhere"], tmp_path)
    with pytest.raises(UserError, match="Choose another"):
        write_report([run], run / "config.yaml")


def test_a_last_line_cut_by_a_kill_is_left_out(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"update": 1, "meta_loss": NaN}\n{"update": 2, "meta')
    assert read_metrics(tmp_path) == [{"update": 1, "meta_loss": None}]
