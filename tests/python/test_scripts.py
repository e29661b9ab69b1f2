import passes
import public_surface
import support_table
from check_intel_isa import Kernel, faults_of


def test_nothing_leaves_the_public_surface():
    listed, found = public_surface.listed(), public_surface.surface()
    assert listed - found == set(), "programs rely on these"
    assert found - listed == set(), "run scripts/public_surface.py"


def test_the_support_table_is_current():
    page = support_table.PAGE.read_text()
    assert support_table.updated(page) == page


def test_the_isa_check_finds_each_fault():
    matvec = Kernel("Matvec<Q4_0, 1>", "//.instCount 1\n  dp4a (16|M0) r1.0<1>:d")
    matrix = Kernel("TiledGemm<XmxMainloop<16> >", "//.instCount 1\n  dpas.8x8 (16|M0) r1:f")
    flash = Kernel("FlashTiles<XmxTile<16>, MlaDecodeArgs>", matrix.assembly)
    assert faults_of([matvec, matrix, flash]) == []
    assert faults_of([matvec, flash]) == ["no kernel matches XmxMainloop"]
    assert faults_of([flash, Kernel(matvec.name, "// dp4a"), Kernel(matrix.name, "//.spill size 64\n  mad")]) == [
        f"{matvec.name} has no dp4a",
        f"{matrix.name} spills 64 bytes",
        f"{matrix.name} has no dpas",
    ]


def test_a_pass_is_remembered_until_a_file_or_the_command_changes(tmp_path):
    header, runs = tmp_path / "a header.h", []

    def passed(command="tidy"):
        passes._digest_of.cache_clear()
        runs.clear()

        def check():
            runs.append(None)
            return [str(header)] if header.read_text() == "good" else None

        return passes.passes(tmp_path / "passes", [command], check), len(runs)

    header.write_text("good")
    assert [passed(), passed(), passed("other")] == [(True, 1), (True, 0), (True, 1)]
    header.write_text("bad")
    assert [passed(), passed()] == [(False, 1), (False, 1)]
