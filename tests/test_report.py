import csv
import json
import shutil

import pytest
from helpers import cli, cli_json, contents, refusal, write_scenes

import edgesod
from edgesod.report.fronts import make_fronts

HOSTILE = "=1+1 <img src=x onerror=alert(1)> $a$"


@pytest.fixture(scope="module")
def fp32(tiny_weights, dataset, tmp_path_factory):
    return edgesod.export(None, "fp32", weights=tiny_weights, data=dataset, out=tmp_path_factory.mktemp("fp32")).path


def from_a_board(bundle, path, p50_ms, mode="15W"):
    """A real bench.json of this machine, with a board's name and figures."""
    result = edgesod.bench(shutil.copytree(bundle, path.with_suffix("")), 0.01)
    result |= {"target": "jetson", "device": {"name": "Jetson Orin Nano", "backend": "TensorRT 10.3"}}
    result |= {
        "latency": {"network": {"p50_ms": p50_ms, "p99_ms": 9}},
        "power": {"joules_per_image": 0.02, "mode": mode},
    }
    path.write_text(json.dumps(result))
    return path


@pytest.mark.parametrize(("limit", "fly"), [(None, None), (0.5, None), (1, "a"), (3.5, "b"), (99, "d")])
def test_the_front_and_the_bundle_to_fly(limit, fly):
    shared = {"device": "x", "data": "y", "data_id": "z", "images": 9, "p99_ms": 9}
    points = {"c": (3, 0.90), "a": (1, 0.89), "d": (4, 0.93), "b": (2, 0.91), "e": (4, 0.92), "f": (5, 0.93)}
    rows = [shared | {"label": key, "bundle": key, "p50_ms": ms, "s_measure": s} for key, (ms, s) in points.items()]
    (front,) = make_fronts(rows, limit)
    assert [row["label"] for row in front["rows"] if row["on_front"]] == ["a", "b", "d"]
    assert front["fly"] == fly


def test_measurements_merge_and_machines_are_never_mixed(tiny_bundle, fp32, tmp_path):
    boards = [
        from_a_board(bundle, tmp_path / f"{index}.json", *figures)
        for index, (bundle, *figures) in enumerate([(tiny_bundle, 2.0), (fp32, 5.0), (fp32, 3.0, "MAXN")])
    ]
    sources = tiny_bundle.path, fp32, tmp_path / "0", *boards
    result = cli_json("report", *sources, "--out", tmp_path / "r.html", "--max-latency", 2.5)
    here, board, faster = result["fronts"]
    assert [len(front["rows"]) for front in (here, board, faster)] == [2, 2, 1]
    assert {row["precision"]: row["latency_from"] for row in here["rows"]} == {"int8": "bench", "fp32": "export"}
    assert (board["device"], board["fly"], faster["fly"]) == (
        "Jetson Orin Nano, TensorRT 10.3, power mode 15W", str(tiny_bundle.path), None
    )  # fmt: skip
    simulated, row = tiny_bundle.manifest["targets"]["jetson"]["measured"]["accuracy"], board["rows"][0]
    assert (row["s_measure"], row["joules_per_image"]) == (simulated["exported"]["s_measure"], 0.02)
    assert row["accuracy_from"].startswith("simulated")
    assert json.loads((tmp_path / "r.json").read_text())["rows"] == result["rows"]
    with (tmp_path / "r.csv").open(encoding="utf-8") as file:
        assert [float(row["p50_ms"]) for row in csv.DictReader(file)] == [row["p50_ms"] for row in result["rows"]]
    assert "not among these" in refusal("report", fp32, boards[0], "--out", tmp_path / "r.html")


def test_data_sets_of_one_name_are_never_mixed(tiny_bundle, tiny_weights, red_bundle, tmp_path):
    write_scenes((other := tmp_path / "harbours") / "test-images", other / "test-labels", range(300, 332))
    half = edgesod.export(None, "fp32", weights=tiny_weights, data=other, out=tmp_path / "other")
    result = edgesod.write_report([tiny_bundle, half, red_bundle], tmp_path / "r.html")
    assert [(front["data"], len(front["rows"])) for front in result["fronts"]] == [
        ("harbours test split, 32 images", 1)
    ] * 2
    assert result["notes"] == ["Function custom FP32 has no labelled result, so it is on no front. Pass --data."]
    (front,) = edgesod.write_report([tiny_bundle, half], tmp_path / "r.html", data=other)["fronts"]
    assert [row["accuracy_from"] for row in front["rows"]] == ["measured here"] * 2


def test_the_float_network_comes_from_weights_too(tiny_bundle, tiny_weights, dataset, tmp_path):
    arguments = "report", tiny_bundle.path, "--out", tmp_path / "r.html", "--data", dataset
    assert "for lack of its float network" in cli(*arguments).stdout
    (row,) = cli_json(*arguments, "--weights", tiny_weights)["rows"]
    exported = tiny_bundle.manifest["targets"]["cpu"]["measured"]["accuracy"]["drop"]
    assert (row["accuracy_from"], row["drop"]) == ("measured here", pytest.approx(exported, abs=1e-4))


def test_it_replaces_only_a_report_and_refuses_damage(fp32, tmp_path):
    copy = shutil.copytree(fp32, tmp_path / "bundle")
    (tmp_path / "mine.csv").write_text("a,b")
    before = contents(tmp_path)
    for out in (tmp_path / "mine.html", copy / "report.html", copy / "manifest.html"):
        assert "would replace" in refusal("report", copy, "--out", out)
    assert "not a whole result" in refusal("report", copy, tmp_path / "mine.csv", "--out", tmp_path / "r.html")
    assert contents(tmp_path) == before
    (copy / "cpu.onnx").write_bytes(b"")
    assert "checksum" in refusal("report", copy, "--out", tmp_path / "r.html")


def test_in_a_browser_it_is_whole_and_names_stay_text(tiny_bundle, fp32, dataset, tmp_path, monkeypatch):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    monkeypatch.chdir(tmp_path)
    data = shutil.copytree(dataset, tmp_path / "<b>data")
    for path in data.glob("test-*/*"):
        path.rename(path.with_stem(HOSTILE + path.stem))
    shutil.copytree(tiny_bundle, HOSTILE)
    edgesod.write_report([HOSTILE, fp32], "r.html", 1000, data)
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        page, requests = browser.new_page(viewport={"width": 390, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "r.html").as_uri())
        assert requests == [(tmp_path / "r.html").as_uri()]
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * (2 + 4 * 4)
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert page.locator("tr.front").count() >= 1
        shown = page.inner_text("body")
    assert all(words in shown for words in (HOSTILE, "<b>data", "Within 1000 ms, fly", "Layer sensitivity"))
    assert f"'{HOSTILE}" in (tmp_path / "r.csv").read_text("utf-8")
