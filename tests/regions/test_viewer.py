from tests.inspection.pages import Page, assert_on_object, region_rows, write_photograph
from tests.regions.building import captioner, parts


def test_regions_through_jitter_and_flips(inspect, tmp_path):
    write_photograph(tmp_path)
    path = region_rows(tmp_path, 12)
    summary = inspect(path, "regions.jitter=true regions.min_scale=0.8 regions.max_scale=1.4", model=captioner())
    page = Page(tmp_path / "inspect.html")
    assert "regions shown: 12" in summary and "flipped" in page.text and "cropped" in page.text
    assert len(page.shapes) == 12 and page.trained.count("red ball") == 12
    for picture, box in page.shapes:
        assert_on_object(picture, box)
    assert inspect(path, f"{parts()} --overwrite") == inspect(path, "--overwrite", model=captioner())
