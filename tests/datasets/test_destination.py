import shutil

import pytest
from support.downloads import build_msd
from support.scans import build_folder, snapshot

from nnunet_lungext.datasets.covid19_p20 import convert_covid19_p20
from nnunet_lungext.datasets.folder import convert_folder
from nnunet_lungext.datasets.join import join_datasets
from nnunet_lungext.datasets.mosmed import convert_mosmed
from nnunet_lungext.datasets.msd_lung import convert_msd_lung
from nnunet_lungext.datasets.nsclc_interobserver import convert_nsclc_interobserver
from nnunet_lungext.datasets.nsclc_radiogenomics import convert_nsclc_radiogenomics
from nnunet_lungext.datasets.nsclc_radiomics import convert_nsclc_radiomics
from nnunet_lungext.errors import LungextError


@pytest.mark.parametrize(
    "convert",
    [
        convert_msd_lung,
        convert_mosmed,
        convert_covid19_p20,
        convert_nsclc_interobserver,
        convert_nsclc_radiogenomics,
        convert_nsclc_radiomics,
    ],
)
@pytest.mark.parametrize("directory_name", ["Dataset007_Old", ".converting-007"])
@pytest.mark.parametrize("route", ["archive", "link", "directory with a link", "directory with a linked directory"])
def test_convert_rejects_an_archive_that_it_would_delete(nnunet_paths, convert, directory_name, route):
    archive = nnunet_paths / "nnUNet_raw" / directory_name / "download.zip"
    archive.parent.mkdir()
    archive.write_bytes(b"only copy")
    link = nnunet_paths / "links/link.zip"
    link.parent.mkdir()
    link.symlink_to(archive.parent if route.endswith("linked directory") else archive)
    with pytest.raises(LungextError, match="which would be replaced"):
        convert(str({"archive": archive, "link": link}.get(route, link.parent)), dataset_id=7, overwrite=True)
    assert archive.read_bytes() == b"only copy"


def test_convert_overwrites_from_an_archive_elsewhere(nnunet_paths):
    archive = shutil.make_archive(nnunet_paths / "download", "tar", build_msd(nnunet_paths / "msd"))
    assert convert_msd_lung(archive).labelled == convert_msd_lung(archive, overwrite=True).labelled


def test_convert_folder_keeps_the_target_of_a_link_that_it_does_not_read(nnunet_paths):
    source = build_folder(nnunet_paths / "scans", "ab")
    old = convert_folder(source, dataset_id=1).folder
    (source / "labels/b.nii.gz").unlink()
    (source / "labels/b.nii.gz").symlink_to(old / "labelsTr/b.nii.gz")
    (source / "cases.csv").write_text("case,role\nb,unlabelled\n")
    with pytest.raises(LungextError, match="which would be replaced"):
        convert_folder(source, dataset_id=1, overwrite=True)


def test_join_datasets_keeps_the_target_of_a_link_in_a_source(nnunet_paths):
    source, old = (
        convert_folder(build_folder(nnunet_paths / cases, cases), dataset_id=dataset_id).folder
        for dataset_id, cases in ((1, "ab"), (2, "cd"))
    )
    (source / "cases.csv").rename(old / "table.csv")
    (source / "cases.csv").symlink_to(old / "table.csv")
    before = snapshot(old)
    with pytest.raises(LungextError, match="which would be replaced"):
        join_datasets(dataset_id=2, labelled=[1], overwrite=True)
    assert snapshot(old) == before
