import csv
import io
import os
import random

import pytest

from nnunet_lungext.datasets.case_table import CaseRow, read_case_table
from nnunet_lungext.datasets.layout import Role
from nnunet_lungext.datasets.raw_table import read_raw_table
from nnunet_lungext.errors import LungextError

CLEAN = "case,patient,role\n007,NA,labelled\nmü b,NA,unlabelled\nc,3,test\n"
SCANS = {"007", "mü b", "c"}
ROWS = {"007": CaseRow("NA", Role.LABELLED), "mü b": CaseRow("NA", Role.UNLABELLED), "c": CaseRow("3", Role.TEST)}


def read(tmp_path, text):
    (tmp_path / "cases.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_case_table(tmp_path / "cases.csv", SCANS)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "Case\nExported today, by me\n\n" + CLEAN + ",,\n\n",
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("case,patient,role", "Case ID,PatientID,Role"),
        CLEAN.replace("case,patient,role", "case,subject,split").replace(",labelled", ",Train"),
        CLEAN.replace("lled", "led"),
        CLEAN.replace("007", '"=""007"""'),
        CLEAN.replace("007", "007.nii.gz").replace("\nc,", "\nC_0000.nii.gz,"),
        CLEAN.replace("ü", "u\u0308").replace("b,NA", "b,na\u200b\xa0"),
        CLEAN + CLEAN,
        CLEAN.replace("patient,role", "participant_id,Train/Test").replace(",labelled", ",train"),
        CLEAN.replace("patient,role", "Patient No.,usage"),
        "case,patient,role,split\n007,NA,labelled,val\nmü b,NA,unlabelled,train\nc,3,test,test\n",
        "case,patient,role,is_test\n007,NA,labelled,0\nmü b,NA,unlabelled,0\nc,3,test,1\n",
        "case,patient,role,name\n007,NA,labelled,Doe\nmü b,NA,unlabelled,Doe\nc,3,test,Doe\n",
        ",case,patient,role,arm\n0,007,NA,labelled,case\n1,mü b,NA,unlabelled,control\n2,c,3,test,case\n",
        'role,note,patient,case\nlabelled,"two\nlines; a, b",NA,007\nunlabelled,,NA,mü b\ntest,,3,c',
    ],
)
def test_tables_as_people_save_them_read_alike(tmp_path, text):
    assert read(tmp_path, text) == ROWS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("007", "7"), "lists '7', which has no scan, but not the scan '007'"),
        (CLEAN.replace("b,NA", "b,"), "line 3: mü b has no patient"),
        (CLEAN.replace("test", "val"), "line 4: 'val' is not a role"),
        (CLEAN.replace("patient", "pateint"), "column 'pateint' but none named patient"),
        (CLEAN.replace("role", "role,Role"), "2 columns for role"),
        (CLEAN + "c,3,labelled", "line 5: c is listed again"),
        (CLEAN.replace(",3,", ",Doe, J,"), "line 4: more cells than columns"),
        (CLEAN.replace("c,3,test", "c,3"), "line 4: fewer cells than columns"),
        (CLEAN.replace(",3,", ',"3,'), "cannot be read"),
        (CLEAN.replace("case", "file"), "no column named case"),
        ("", "no column named case"),
        (CLEAN.encode("cp1252"), "Save it as 'CSV UTF-8'"),
        (CLEAN.encode("utf-16"), "Save it as 'CSV UTF-8'"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(LungextError, match=cause):
        read(tmp_path, text)


def test_read_raw_table_returns_the_stated_rows(tmp_path):
    assert read_raw_table(tmp_path) == {}
    (tmp_path / "cases.csv").write_text("case,role\na,test\n")
    assert read_raw_table(tmp_path) == {"a": CaseRow(None, Role.TEST)}
    (tmp_path / "cases.csv").write_text("case,patient\na,'=p\n'-b,'=p\n")
    assert read_raw_table(tmp_path) == {"a": CaseRow("=p"), "-b": CaseRow("=p")}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("case,role,split\nc,labelled,test", "line 2: c has 'test' in the column 'split', but its role is labelled"),
        ("case,role,Set\nc,unlabelled,Hold-out", "'Hold-out' in the column 'Set'"),
        ("case,role,split\nc,test,train", "'train' in the column 'split', but its role is test"),
        ("case,role,split\nc,,test", "its role is not given"),
        ("case,is_test\n007,0\nc,1", "line 3: c has '1' in the column 'is_test'"),
        ("case,train\n007,yes\nc,no", "line 3: c has 'no' in the column 'train'"),
        ("case,fold\n007,0\nc,test", "'test' in the column 'fold'"),
        ("case,fold\n007,0\nc,-1", "'-1' in the column 'fold'"),
        ("case,kfold\n007,0.0\nc,-1.0", "'-1.0' in the column 'kfold'"),
        ("case,is_test\n007,FALSCH\nc,WAHR", "line 3: c has 'WAHR'"),
        ("case,test_flag\n007,\nc,✓", "line 3: c has '✓'"),
        ("case,used_for_testing\n007,0.00\nc,1.00", "line 3: c has '1.00'"),
        ("case,use_for_training\n007,✓\nc,", "line 3: c has '' in the column 'use_for_training'"),
        ("case,group\n007,\nc,Test (external)", "line 3: c has 'Test .external.'"),
        ("case,group\n007,\nc,test_B", "line 3: c has 'test_B'"),
        ("case,cohort\n007,development\nc,validation", "'development' is not a role.* a new column named role"),
        ("case,cohort\n007,internal\nc,external", "'internal' is not a role"),
        ("case,USUBJID\nc,4711", "column 'USUBJID' but none named patient"),
        ("case,Pt\nc,4711", "column 'Pt' but none named patient"),
        ("case,PT\n007,1\nc,1", "line 3: c has the same 'PT' as an earlier row"),
        ("case,cohort\n007,train\nc,external", "'external' is not a role.* in 'cohort'"),
        ("case,subset\n007,Tr\nc,Ts", "'Tr' is not a role"),
        ("case,data_split\n007,0\nc,1", "column 'data_split' but none named role"),
        ("case,Subject Name\nc,Doe", "column 'Subject Name' but none named patient"),
        ("case,MRN\nc,4711", "column 'MRN' but none named patient"),
        ("case,PID\nc,4711", "column 'PID' but none named patient"),
        ("case,ID\n007,x\nc,X", "line 3: c has the same 'ID' as an earlier row"),
        ("case,patient,subject\n007,p,x\nc,q,x", "line 3: c has the same 'subject' as an earlier row"),
        ("case,role\nc,test\ncase,patient,role\n007,p,labelled", "line 2: a case above the header"),
        ("case,patient\n007,p\npatient,case\np,c", "line 3: a second, different header"),
    ],
)
def test_read_case_table_rejects_a_split_or_patient_that_it_would_ignore(tmp_path, text, cause):
    with pytest.raises(LungextError, match=cause):
        read(tmp_path, text)


@pytest.mark.parametrize("column", ["pT", "inpatient", "Age of patient", "sex_subject", "contact person"])
def test_read_case_table_ignores_clinical_columns(tmp_path, column):
    assert read(tmp_path, f"case,{column},quality\n007,2,valid\nc,2,valid") == {"007": CaseRow(), "c": CaseRow()}
    rows = read(tmp_path, f"case,patient,{column},PT\n007,p,2,12\nc,q,2,12")
    assert rows == {"007": CaseRow("p"), "c": CaseRow("q")}


def test_read_case_table_raises_only_clear_errors_for_mutated_bytes(tmp_path):
    generator = random.Random(0)
    fragments = [bytes([value]) for value in b',;\t|"\n\r\0\xff= '] + [b"case", b"test", b"role", b"patient", b"split"]
    accepted_count = 0
    iteration_count = int(os.environ.get("LUNGEXT_FUZZ_ITERATIONS", 300))
    for _ in range(iteration_count):
        content = bytearray(CLEAN.encode())
        for _ in range(generator.randint(1, 4)):
            start = generator.randrange(len(content) + 1)
            replacement = generator.choice([*fragments, b"", generator.randbytes(1), content[:start]])
            content[start : start + generator.choice([0, 0, 1, 5])] = replacement
        try:
            rows = read(tmp_path, bytes(content))
        except LungextError as error:
            assert "cases.csv" in str(error)
        else:
            accepted_count += 1
            assert all(case and row.patient != "" for case, row in rows.items())
    assert 0 < accepted_count < iteration_count


def test_read_case_table_finds_the_columns_in_any_order_and_dialect(tmp_path):
    generator = random.Random(0)
    for _ in range(100):
        columns = [
            [generator.choice(["case", "Case ID"]), *ROWS],
            [generator.choice(["patient", "Subject_ID", "participant"]), *(row.patient for row in ROWS.values())],
            [generator.choice(["role", "Set", "Gruppe"]), *(row.role for row in ROWS.values())],
            ["comment", *("".join(generator.choices(',;|"\n xy', k=4)) for _ in ROWS)],
        ]
        generator.shuffle(columns)
        text = io.StringIO()
        csv.writer(text, delimiter=generator.choice(",;\t|")).writerows(zip(*columns, strict=True))
        assert read(tmp_path, text.getvalue()) == ROWS
