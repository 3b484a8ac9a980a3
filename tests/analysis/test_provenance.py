import json

import pytest
from support.asymmetric_chest import LESION, SPACING, save_case
from support.predictions import save

from nnunet_lungext.analysis.evaluation import evaluate
from nnunet_lungext.analysis.report import write_report
from nnunet_lungext.cli.main import main
from nnunet_lungext.errors import LungextError
from nnunet_lungext.files import content_stamp


def write_record(root, case, recipe, **fields):
    """Writes a record with the fields that format 1 was released with."""
    files = {f"{case}.nii.gz": [content_stamp(root / f"masks/{case}.nii.gz")]}
    (root / "masks/.lungext").mkdir(exist_ok=True)
    record = {"format": 1, "source": "0", "content": "0", "recipe": recipe, "files": files}
    (root / f"masks/.lungext/{case}.json").write_text(json.dumps(record | fields))


@pytest.fixture
def root(tmp_path):
    for case in "ab":
        save_case(tmp_path, case)
        write_record(tmp_path, case, "first")
    return tmp_path


def run_evaluate(root, **options):
    return evaluate(root / "truth", root / "masks", root / "scores", **options).summary


def run_report(root, **options):
    return write_report(root / "images", root / "masks", root / "report", **options).read_text(encoding="utf-8")


CHANGES = {
    "model second: b": lambda root: write_record(root, "b", "second"),
    "not written by `lungext predict`: b": lambda root: (root / "masks/.lungext/b.json").unlink(),
    "interrupted: b": lambda root: write_record(root, "b", None),
    "modified after `lungext predict`: b": lambda root: save(root / "masks/b.nii.gz", LESION[::-1], SPACING),
}


@pytest.mark.parametrize("message", CHANGES)
def test_read_provenance_rejects_mixed_masks_in_both_commands(root, message):
    assert run_evaluate(root)["models"] == ["first"]
    CHANGES[message](root)
    for run_command, options in ((run_evaluate, {}), (run_report, {"truth": root / "truth"})):
        with pytest.raises(LungextError, match=rf"model first: a\n.*{message}\n.*--allow-mixed-models"):
            run_command(root, **options)
    assert not (root / "report").exists()
    assert run_evaluate(root, cases=["a"])["cases"] == 1


def test_read_provenance_accepts_a_declared_mix(root):
    write_record(root, "b", "second")
    for command in (["evaluate", root / "truth"], ["report", root / "images"]):
        assert main([*map(str, [*command, root / "masks", "-o", root / "out"]), "--allow-mixed-models"]) == 0
    assert json.loads((root / "out/summary.json").read_text())["models"] == ["first", "second"]
    assert "model second: b" in (root / "out/index.html").read_text(encoding="utf-8")


def test_write_report_shows_corrected_masks_without_a_truth(root):
    save(root / "masks/b.nii.gz", LESION[::-1], SPACING)
    assert "modified after `lungext predict`: b" in run_report(root)
    (root / "masks/predict_from_raw_data_args.json").touch()
    with pytest.raises(LungextError, match="not all from one model"):
        run_report(root)


def test_evaluate_takes_label_names_from_the_record_before_a_later_dataset_json(root):
    write_record(root, "a", "first", labels={"background": 0, "ggo": 1, "consolidation": 2})
    (root / "masks/dataset.json").write_text('{"labels": {"background": 0, "consolidation": 1, "ggo": 2}}')
    labels = run_evaluate(root, cases=["a"])["labels"].values()
    volumes = {label["name"]: label["metrics"]["predicted_ml"]["mean"] for label in labels}
    assert volumes == pytest.approx({"consolidation": 0, "ggo": 1.62})


@pytest.mark.parametrize(("fields", "message"), [({"format": 2}, "later release"), ({"files": 1}, "not a prediction")])
def test_read_record_rejects_an_unknown_format(root, fields, message):
    write_record(root, "b", "first", **fields)
    with pytest.raises(LungextError, match=rf"b\.json .*{message}"):
        run_evaluate(root)
