"""Early warnings, summaries and the HTML page."""

import json
import re
import shutil
import subprocess

import pytest
import torch
from torch import nn

from pystate import NonFiniteError, watch
from pystate.cli import main
from pystate.monitor._incidents.report import render
from pystate.monitor._records.scans import Range, StepRanges
from tests.helpers import default_type
from tests.monitor.cases import Block, Net, half

pytestmark = pytest.mark.usefixtures("default_device")

HOSTILE = "<img src=x onerror=\"document['title']='hit'\">"


def train(model, batches, scale=1.0, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with watch(model, optimizer, **{"out": None} | options) as watching:
        for batch in batches:
            (model(batch) * scale).backward()
            optimizer.step()
            optimizer.zero_grad()
    return watching


def test_a_climbing_range_warns_once_and_a_steady_one_never(recwarn):
    model = Net(Block(None).fc).half()
    train(model, [half(3e4)] * 9)
    assert not recwarn
    train(model, [half(2.0**power) for power in range(15)])
    (warning,) = recwarn
    assert re.search(
        r"of block .*4\.1e\+03 by step 12. Its headroom is 16 times", str(warning.message)
    )


@pytest.mark.parametrize("scale", [1e-5, 1e-9])
def test_a_gradient_that_flushes_to_zero_warns_once(recwarn, scale):
    train(Net(nn.Linear(4, 4)).half(), [half(1)] * 5, scale)
    assert ["fp16 gradient of block is flushing" in str(one.message) for one in recwarn] == [True]


def test_one_step_tells_which_layers_cannot_be_cast_down(capsys, tmp_path):
    model = Net(nn.Sequential(*(Block(None, gain).fc for gain in (1e3, 1e3, 1e-12))))
    watching = train(model, [torch.ones(1, 4)])
    watching.summary()
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:4]]
    assert [row[-2:] for row in rows] == [
        ["fits", "overflows"],
        ["overflows"] * 2,
        ["underflows"] * 2,
    ]
    assert watching.metrics()["output_max/block.1"] == 1e6
    watching.report(tmp_path / "new" / "healthy.html")
    assert (
        "The output of block.1, against the limit of float32"
        in (tmp_path / "new/healthy.html").read_text()
    )


@pytest.fixture
def page(tmp_path):
    layers = nn.Sequential()
    layers.add_module(HOSTILE, Block(None, 300).fc)
    with pytest.raises(NonFiniteError) as caught:
        train(Net(layers).half(), [half(1), half(2), half(300)], out=tmp_path)
    return caught.value.incident.path / "report.html"


def test_an_incident_has_a_page_that_can_be_rebuilt(page, tmp_path):
    text = page.read_text()
    assert text.index("overflow in aten.mm") < text.index("self.block(x)") < text.index("replay(")
    assert not re.search(r"<img|<script|<link|https?:|url\(", text)
    page.unlink()
    assert (main(["report", str(page.parent)]), page.read_text()) == (0, text)
    assert main(["report", str(tmp_path)]) == 2


def dom_of(page):
    flags = "--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"
    files = "--allow-file-access-from-files", f"--user-data-dir={page.parent / 'profile'}"
    command = ["chromium", *flags, *files, page.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout


@pytest.mark.cpu_only
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser_names_stay_text(page):
    dom = dom_of(page)
    assert "<h1>Step 2: overflow in aten.mm.default, in block.&lt;img" in dom
    assert dom.count("<circle") == 3


def test_2000_modules_stay_under_5_mb():
    names = [f"model.decoder.layers.{n}.feed_forward.projection" for n in range(2000)]
    table = {name: Range(0.1, 10.0 ** (n % 7), 0, torch.half) for n, name in enumerate(names)}
    text = render(None, [StepRanges(step, table) for step in range(200)])
    assert (len(text) < 5e6, text.count('class="row')) == (True, 2000)


def test_a_forward_that_no_scale_can_mend_warns_once_at_the_users_line(recwarn):
    model, scaler = Net(Block(None, 1e3).fc), torch.amp.GradScaler(default_type())
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with watch(model, optimizer, scaler, out=None):
        for value in [1e3] * 4 + [1e-3] + [1e3] * 8:
            with torch.autocast(default_type(), torch.float16):
                loss = model(torch.full((1, 4), value))
            scaler.scale(loss.square()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    (warning,) = recwarn
    text = " ".join(str(warning.message).split())
    assert re.search("skipped 8 of the last 9 steps.*output of block had 4 .inf", text)
    assert warning.filename == __file__


def test_a_warning_counts_the_updates_that_were_dropped_in_a_row(recwarn):
    values = [torch.nan, 1.0, torch.nan, torch.nan]
    train(Net(nn.Linear(4, 4)), [torch.full((1, 4), x) for x in values], on_fault="skip")
    starts = [str(one.message).partition(".")[0] for one in recwarn]
    assert starts[:3] == ["The update was dropped"] * 2 + ["The update was dropped, 2 in a row now"]
    assert starts[3:] == ["watch has dropped 3 of 4 updates"]
    assert {one.filename for one in recwarn} == {__file__}


@pytest.fixture
def deep_page(tmp_path):
    """Of 400 layers in 100 blocks, with a spike in step 40."""
    blocks = (nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))) for _ in range(100))
    model = nn.ModuleDict({HOSTILE: nn.Linear(4, 4), "blocks": nn.ModuleList(blocks)})
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    with pytest.warns(RuntimeWarning, match="spike"), watch(model, optimizer, out=None) as watching:  # noqa: PT031
        for step in range(50):
            x = model[HOSTILE](torch.randn(8, 4)) * (300 if step == 40 else 1)
            watching.check(sum(one(x).square().mean() for one in model.blocks)).backward()
            optimizer.step()
            optimizer.zero_grad()
    watching.report(tmp_path / "run.html")
    return tmp_path / "run.html"


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser_400_layers_begin_with_curves_and_a_map_that_fit_a_screen(deep_page, tmp_path):
    probe = """<iframe src="run.html" width="1200" height="1000"></iframe><script>
    onload = () => {
      const page = frames[0].document, all = query => [...page.querySelectorAll(query)];
      const rows = all("body > .layer"), box = one => one.getBoundingClientRect();
      const mark = box(all(".mark")[0]), hot = rows[1].querySelector(".g6");
      const [width, left] = [box(all("#curves rect")[0]).width, box(all("#curves rect")[0]).left];
      document.body.textContent = JSON.stringify({
        curves: all(".curve").filter(one => box(one).width > 600).length,
        marked: Math.round(49 * (mark.left + mark.width / 2 - left) / width),
        hot: [...hot.parentNode.querySelectorAll("i")].indexOf(hot),
        rows: rows.length, folded: all("details .layer").length, images: all("img").length,
        fits: box(rows.at(-1)).bottom < 1100 && page.documentElement.scrollWidth <= 1200,
      });
    };</script>"""
    (tmp_path / "probe.html").write_text(probe)
    found = json.loads(re.search(r"<body>(.*)</body>", dom_of(tmp_path / "probe.html"))[1])
    assert found == {
        **{"curves": 3, "marked": 40, "hot": 40, "fits": True},
        **{"rows": 34, "folded": 401, "images": 0},
    }


def test_an_incidents_page_has_the_curves_before_the_ranges(page):
    text = page.read_text()
    places = [text.index(x) for x in ('id="curves"', "Gradient norm by layer", "Largest magnitude")]
    assert places == sorted(places)
