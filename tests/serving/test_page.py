"""The demo page and the API docs, in Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from maskrt.export.importers.end_to_end import import_end_to_end
from maskrt.serving.access import Access
from support.networks import write_red_box_network
from support.serving import TIMEOUT_SECONDS, make_red_box_png, run_server

LABEL = "<b>wedge</b>"
DROP_FILE_SCRIPT = """([name, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""
READ_PIXEL_SCRIPT = """async (image, [x, y]) => {
    await image.decode();
    const canvas = new OffscreenCanvas(image.naturalWidth, image.naturalHeight).getContext("2d");
    canvas.drawImage(image, 0, 0);
    return [...canvas.getImageData(x, y, 1, 1).data];
}"""


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if not path:
        (pytest.fail if os.environ.get("MASKRT_TESTS_NEED_DATA") else pytest.skip)("needs Chromium")
    expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
    with sync_playwright() as playwright:
        # No name resolves, as on a machine with no network.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=path, args=[offline, "--no-proxy-server"])


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    directory = tmp_path_factory.mktemp("html-label")
    paths = write_red_box_network(directory)
    paths["names"].write_text(f"decoy\n{LABEL}\n")
    import_end_to_end(**paths).write(directory / "bundle")
    with run_server(directory / "bundle", Access("secret")) as client:
        yield client


@pytest.fixture
def page(browser, client):
    with browser.new_page(base_url=client.url) as page:
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        urls = []
        errors = []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors
    assert all(url.startswith((client.url, "data:")) and "secret" not in url for url in urls)


def test_dropped_image_is_shown_with_its_masks(page):
    page.goto("/")
    page.evaluate(DROP_FILE_SCRIPT, ["<i>a</i>.png", list(make_red_box_png())])
    for key, expected_status in (("guess", "needs its API key"), ("secret", "key is wrong")):
        expect(page.get_by_role("status")).to_contain_text(expected_status)
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("<i>a</i>.png: 1 found")
    expect(page.get_by_role("listitem")).to_have_text([f"{LABEL} 0.90"])
    overlay = page.get_by_role("img")
    expect(overlay).to_be_visible()
    # The box is red, and the mask on one side of its diagonal is tinted in its class's pink.
    blue_values = sorted(
        overlay.evaluate(READ_PIXEL_SCRIPT, point)[2] for point in ([16, 40], [44, 40])
    )
    assert blue_values[0] < 20 and blue_values[1] > 50

    text = {"name": "notes.png", "mimeType": "image/png", "buffer": b"not an image"}
    page.locator("input[type=file]").set_input_files(text)
    expect(page.get_by_role("status")).to_contain_text("notes.png: cannot read")
    expect(overlay).to_be_hidden()


def test_the_docs_open_with_no_network(page):
    page.goto("/docs")
    for path in ("/segment", "/v2/models/{name}/infer"):
        expect(page.locator(f'[data-path="{path}"]')).to_be_visible()
    expect(page.get_by_role("button", name="Authorize", exact=True)).to_be_visible()
