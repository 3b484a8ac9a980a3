import numpy as np
import pytest
from support.asymmetric_chest import LESION, SHAPE, save_case
from support.browser import CHROMIUM, chromium_page
from support.predictions import ORIENTATIONS, boxes

from nnunet_lungext.analysis.report import write_report

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")
s_ = np.s_
MARKUP = "<img src=x onerror=window.ran=1>&amp;\"'{{7}}<!--"
CASES = "#cohort tbody th"


@pytest.fixture(scope="module")
def browser():
    with chromium_page() as page:
        yield page


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    root = tmp_path_factory.mktemp("cohort")
    save_case(root, "case10")
    save_case(root, "case9", mask=boxes(SHAPE, (1, s_[2:10, 4:24, 24:34])))
    save_case(root, MARKUP, mask=LESION * boxes(SHAPE, (1, s_[8])))
    save_case(root, "=healthy", mask=boxes(SHAPE), truth=boxes(SHAPE))
    (root / "masks/dataset.json").write_text('{"labels": {"background": 0, "</template><b>GGO": 1}}')
    options = {"truth": root / "truth", "lungs": root / "lungs", "grade": True}
    return write_report(root / "images", root / "masks", root / "out", **options)


def pictures(page):
    """Returns the pixels of each picture on display, as the user sees them."""
    screen = page.screenshot().astype(int)
    return [
        screen[round(box["top"]) : round(box["bottom"]), round(box["left"]) : round(box["right"])]
        for box in page.rectangles(".picture")
    ]


def outlined(pixels):
    return pixels[..., 0] - pixels[..., 2] > 100


def centre(selected):
    """Returns the middle of some pixels as shares of the picture, from the left and from the top."""
    return (np.argwhere(selected).mean(axis=0) / selected.shape)[::-1].tolist()


def test_a_right_anterior_upper_lesion_is_shown_there_in_all_48_orientations(browser, tmp_path):
    for index, orientation in enumerate(ORIENTATIONS):
        save_case(tmp_path, orientation, orientations=(orientation, ORIENTATIONS[index * 7 % 48], "LPS", "LPS"))
    browser.open(write_report(tmp_path / "images", tmp_path / "masks", tmp_path / "out"))
    from_right, from_front, from_head = 9.5 / 40, 7.5 / 30, 2.5 / 12
    expected = [(from_right, from_front), (from_right, from_head), (from_front, from_head)]
    for orientation in sorted(ORIENTATIONS):
        assert browser.each("#scan h2") == [orientation]
        for pixels, place, ratio in zip(pictures(browser), expected, (80 / 90, 80 / 72, 90 / 72), strict=True):
            assert pixels.shape[1] / pixels.shape[0] == pytest.approx(ratio, abs=0.02)
            assert centre(outlined(pixels)) == pytest.approx(place, abs=0.01)
            # The scan itself is brightest there, so it was turned like its outline.
            at = np.multiply(place[::-1], pixels.shape[:2]).astype(int)
            assert pixels[tuple(at)].min() > 200
        browser.press("j")
    marks = list(zip(browser.each(".mark"), browser.rectangles(".mark"), strict=True))
    for first, letters in ((0, "RLAP"), (4, "RLHF"), (8, "APHF")):
        across, down = (sorted(marks[first : first + 4], key=lambda mark: mark[1][axis]) for axis in "xy")
        assert across[0][0] + across[-1][0] + down[0][0] + down[-1][0] == letters


def test_the_page_is_self_contained_and_says_what_it_is_for(browser, cohort):
    browser.open(cohort)
    assert "Not for diagnosis" in browser.each("header")[0]
    assert browser.each("#scan dd") == ["1", "57.6 ml", "1.6 ml", "0.00", "0.0%", "80.0%", "33.3%", "CT-2"]
    assert "affected shares of 173 ml of lung" in browser.each("#scan .hint")[0]
    assert browser.each(".lesions tr:nth-child(2) td") == [
        "1.62",
        "12.0",
        "120",
        "right lung",
        "10",
        "18, 21, 54",
        "missed",
    ]
    fetched = {event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")}
    assert {url for url in fetched if not url.startswith("data:")} == {cohort.as_uri()}
    assert browser.seen("Runtime.exceptionThrown") + browser.seen("Log.entryAdded") == []


def test_names_stay_text(browser, cohort):
    browser.open(cohort, "#scan-2")
    assert browser.each("#scan h2") == [MARKUP]
    assert browser.each(".legend") == ["</template><b>GGO"]
    assert browser.run("window.ran") is None


def test_the_cohort_sorts_and_filters(browser, cohort):
    browser.open(cohort)
    assert browser.each(CASES) == ["case9", MARKUP, "case10", "=healthy"]
    browser.click("#cohort th:nth-child(2)")
    assert browser.each(CASES) == ["case10", MARKUP, "case9", "=healthy"]
    browser.click("#cohort th:nth-child(5)")
    assert browser.each(CASES) == ["case9", "case10", MARKUP, "=healthy"]
    browser.click("#cohort th:nth-child(1)")
    assert browser.each(CASES)[2:] == ["case9", "case10"]
    browser.click("#filter")
    browser.press("H")
    assert browser.each(CASES) == ["=healthy"]
    browser.click("#cohort tbody td")
    assert "No lesion" in browser.each(".controls")[0]


def test_truth_and_prediction_are_shown_for_each_error_and_outlines_can_be_hidden(browser, cohort):
    browser.open(cohort)
    assert browser.each(".caption b") == ["truth", "prediction"] * 3
    assert [outlined(pixels).any() for pixels in pictures(browser)[4:]] == [False, True]
    browser.click("button[data-show='2']")
    assert [outlined(pixels).any() for pixels in pictures(browser)[4:]] == [True, False]
    browser.click("#outlines")
    assert not any(outlined(pixels).any() for pixels in pictures(browser))


def test_a_click_enlarges_one_plane_with_the_truth_beside_the_prediction(browser, cohort):
    browser.open(cohort)
    small = browser.rectangles(".picture")[2]
    browser.click("[data-plane=coronal]")
    browser.press("j")
    assert browser.each(".caption") == ["Coronal: truth", "Coronal: prediction"]
    truth, prediction = browser.rectangles(".picture")
    assert truth["top"] == prediction["top"]
    assert truth["right"] < prediction["left"]
    assert truth["width"] > 1.4 * small["width"]
    assert truth["width"] / truth["height"] == pytest.approx(80 / 72, abs=0.01)
    browser.click("figure")
    assert len(browser.rectangles(".picture")) == 6
