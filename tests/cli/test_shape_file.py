import io
import sys
from pathlib import Path

import pytest

from fp4tune.cli.shape_file import MOST_BYTES, read_shape_file, read_shapes
from fp4tune.families import get_family

BOTH = ["nvfp4-gemv m=7168 k=16384 l=1", "nvfp4-gemv m=4096 k=7168 l=8"]


def read(content, family="nvfp4-gemv", **variant):
    found = read_shapes(content if isinstance(content, bytes) else content.encode(), "shapes.csv", family, variant)
    return [str(problem) for problem in found.problems]


@pytest.mark.parametrize(
    "content",
    [
        "7168x16384\n4096x7168x8",
        "\ufeff7168 X 16384\r\n\r\n4096\xd77168\xd78\r\n",
        "7168,16384,\r4096,7168,8\r",
        "7168;16384;1\n;;\n4096;7168;8\n",
        '"7168","16384"\n"4096","7168","8"\n',
        "7168.0\t16384.0\n4096.0\t7168.0\t8.0\n",
        "# decode\n7168 16384  # up\n// batch\nK=7168, M=4096, L=8\n",
        "Shapes of Llama-3 8B\n7168x16384\nNVFP4_GEMV 4096x7168x8\n",
        "m,k,l\n7168,16384,\n4096,7168,8\n",
        "sep=;\r\nLayers, exported 2026-01-02 10:30;;\r\n;;\r\nL;K;M\r\n1;16384;7168\r\n8;7168;4096\r\n",
        'Layer, M (rows), K, L\n"up #1, fused","7,168","16,384",1\ndown,4096.0,7168.00,8\n',
        "m;k;l\n7.168;16\xa0384;1\n4096,0;7168;8\n",
        'Family,Shape\nnvfp4-gemv,7168x16384\n,"4096,7168,8"\n',
        "shape\n7168,16384\n4096x7168x8\n",
        ";7 168;16.384\n;4 096;7.168;8\n",
        "```csv\nlayer,m,k,l\nup,7168,16384,1\ndown,4096,7168,8\nTotal,11264,23552,9\n```\n",
        "m,k,layer,l\n7168,16384,expert #1,1\n4096,7168,expert #2 // up,8\n",
        "Layer #;M;K;L\nexpert #1;7168;16384;1\nexpert #2;4096;7168;8\n",
        "#,m,k,l\n1,7168,16384,1\n2,4096,7168,8\n",
        "m,k,l # sizes\n7168,16384 # up, fused\n4096,7168,8, # down, 2\n",
        "m,k,l,layer\n7168,16384,1,up # a, b\n# 1,16,1,old\n4096,7168,8,down\n",
        "7168x16384 # the order is m,k,l\n# m,k,l\n4096,7168,8\n",
        'm,k,note,l\n7168,16384,"two\nlines",1\n4096,7168,"5"" wide",8\n',
        '"7 168";"16 384"\n"4096";"7168";"8"\n',
        '"7,168","16,384"\n"4,096","7,168",8\n',
        "shape // up, down\n7168,16384\n4096x7168x8\n",
        "m k l\n7168   16384 1\n4096 7168 8\n",
        "| m | k | l |\n|---|---|---|\n| 7168 | 16384 | 1 |\n| 4096 | 7168 | 8 |\n",
        "m,k\n7168,16384\nm,k,l\n4096,7168,8\n",
        "m,k\n7168,16384\nnvfp4-gemv m=4096 k=7168 l=8\n",
        "M\tK\tL\r\n7168\t16384\t1\r\n4096\t7168\t8\r\n".encode("utf-16"),
        "Größen\n7168\xd716384\n4096\xd77168\xd78\n".encode("cp1252"),
    ],
)
def test_files_as_they_are_saved(content):
    assert read(content) == BOTH


def test_a_line_overrides_the_command_lines_family_and_variant():
    table = "family,m,k,DType\n,64,128,\n,64,128,FP16\nnvfp4-gemv,64,128,\n"
    lines = "64x128\n64x128, dtype = fp16\nnvfp4-gemv 64x128\n"
    expected = [f"int4-gemv m=64 k=128 dtype={each}" for each in ("bfloat16", "float16")]
    for content in (table, lines):
        assert read(content, "int4-gemv", dtype="bf16") == [*expected, "nvfp4-gemv m=64 k=128 l=1"]


@pytest.mark.parametrize(
    "content",
    [
        "moe 1x768x2048x128x8 weights=mxfp4 activation=gelu_tanh",
        "MoE experts=128, top=8, m=1, n=768, k=2048, weights: MXFP4, activation: gelu_tanh",
        "Layer,Family,M,N,K,Experts,Top,Weights,Activation\nblock #3,moe,1,768,2048,128,8,mxfp4,gelu_tanh",
    ],
)
def test_expert_layers(content):
    problem = get_family("moe").problem((1, 768, 2048, 128, 8), weights="mxfp4", activation="gelu_tanh")
    assert read(content) == read(str(problem)) == [str(problem)]


def test_a_column_that_only_expert_layers_have_is_ignored_for_other_families():
    found = read_shapes(b"m,n,k,activation,experts\n1,64,128,gelu,8\n1,32,128,,8\n", "f", "linear", {})
    assert [each["n"] for each in found.problems] == [64, 32]
    assert found.notes == [f"f, line 2: ignoring the column {name} for linear" for name in ("activation", "experts")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("64x128\n\n64x12o8\n", "line 3: bad shape"),
        ("64x12o8\n64x128\n", "line 1: bad shape"),
        ("m=64\n64x128\n", "line 1: .*k is missing"),
        ("7168\n64x128\n", "line 1: .*k is missing"),
        ("gemm 64x128\n", "line 1: unknown family"),
        ("64x128\nthe end\n", "line 2"),
        ("64,128,1\n,128,32\n", "line 2: .*is a cell empty"),
        ("64,128\n#REF!,128\n", "line 2: bad shape"),
        ("m,k,l\n64,128,#REF!\n", "line 2: .*not a whole number"),
        ("m,k,l\n64,128,####\n", "line 2: .*not a whole number"),
        ('m,k,note\n64,128,"up\n32,64,down\n', "closing quote"),
        ('m,k,note\n64,128,"\n32,64,"\n', "closing quote"),
        pytest.param("1" * 30_000, "line 1: .*limit for a line", id="a long line"),
        pytest.param("1 " + "1" * 60 + "a", "line 1: bad shape", id="digits that a regex could backtrack over"),
        ("m,k\n64,100\n", "line 2: .*16"),
        ("m,k\n7,168,16384\n", "line 2: it has 3 cells"),
        ("m;k\n64.000;128\n", "line 2: 64.000 could be 64 or 64000"),
        ("m,k\n64.5,128\n", "line 2: .*not a whole number"),
        ("m,k,dtype\n64,128,fp16\n", "line 2: .*no option 'dtype'"),
        ("m,k,m\n1,16,1\n", "line 1: it names m twice"),
        ("m,k,Group size,group_size\n1,16,32,64\n", "line 1: it names group_size twice"),
        ("m=1 k=16 M=2\n", "line 1: .*m is given twice"),
        ("int4-gemv 64x128 dtype=bf16 dtype=fp16\n", "line 1: it names dtype twice"),
        ("linear 1x64x128 weights=int4 group-size=32 group_size=64\n", "line 1: it names group_size twice"),
        ("m,k,dtypes\n64,128,bf16\n", "line 1: the column dtypes may be meant as dtype"),
        ("# nothing\n", "holds no shapes"),
        (b"PK\3\4\0\0", "is not text"),
    ],
)
def test_what_cannot_be_read_is_named(content, message):
    with pytest.raises(ValueError, match=f"shapes.csv.*{message}"):
        read(content)


def test_what_is_passed_over_is_noted():
    first, second = read_shapes(b"My layers\nm,k,batch\n64,128,4\n", "f", "nvfp4-gemv", {}).notes
    assert "line 1: skipping 'My layers'" in first and "ignoring the columns batch" in second
    _, skipped = read_shapes(b"rank,m,k\n#1,32,64\n#2,32,64\n3,64,128\n", "f", "nvfp4-gemv", {}).notes
    assert "line 2: skipping the rows that start with #" in skipped


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["64\xd7128", "# coding: latin-1\n64\xd7128", "m;k\n64;128\xa0"])
def test_even_a_very_short_file_is_decoded_as_it_was_saved(text, encoding):
    assert read(text.encode(encoding)) == ["nvfp4-gemv m=64 k=128 l=1"]


def test_reading_stops_at_the_size_limit(tmp_path, monkeypatch):
    with (huge := tmp_path / "huge.csv").open("wb") as file:
        file.truncate(5 << 30)  # sparse
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"64x128\n" * (MOST_BYTES // 4))))
    for path, name in ((huge, "huge.csv"), (Path("-"), "standard input")):
        with pytest.raises(ValueError, match=f"{name} is larger than 4 MiB"):
            read_shape_file(path, "nvfp4-gemv", {})
    assert sys.stdin.buffer.tell() == MOST_BYTES + 1
