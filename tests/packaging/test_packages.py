"""The .deb and the wheel, built for real and looked into. Installing them is the lab's job."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from k3s_shutdownd.install.system_files import CONFIG, CONFIG_DROP_INS, system_files

PROJECT = Path(__file__).resolve().parents[2]
BUILD = (sys.executable, PROJECT / "packaging/build.py")


def run(*command: str | Path, cwd: Path = PROJECT) -> str:
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def tree(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The unpacked .deb."""
    if not shutil.which("dpkg-deb"):
        pytest.skip("needs dpkg-deb")
    directory = tmp_path_factory.mktemp("deb")
    package = run(*BUILD, "deb", "--out", directory).splitlines()[-1]
    run("dpkg-deb", "--raw-extract", package, directory / "tree")
    return directory / "tree"


def test_every_file_under_systemd_is_shipped() -> None:
    shipped = [f"/{path}" for path in system_files(Path("usr"), str)]
    for source in filter(Path.is_file, (PROJECT / "systemd").rglob("*")):
        assert any(path.endswith(f"/{source.relative_to(PROJECT / 'systemd')}") for path in shipped), source


def test_the_config_is_all_that_is_under_etc(tree: Path) -> None:
    assert [path for path in (tree / "etc").rglob("*") if path.is_file()] == [tree / CONFIG]
    assert (tree / CONFIG).stat().st_mode & 0o777 == 0o644
    assert (tree / CONFIG_DROP_INS).is_dir()
    assert (tree / "DEBIAN/conffiles").read_text() == f"/{CONFIG}\n"


def test_it_has_compiled_modules_for_just_the_pythons_that_it_accepts(tree: Path) -> None:
    control = (tree / "DEBIAN/control").read_text().splitlines()
    assert [line for line in control if "Depends" in line] == [
        "Pre-Depends: python3 (>= 3.10)",
        "Depends: python3 (<< 3.16)",
    ]
    for library in ("multidict", "yaml"):
        tags = sorted(module.name.split("-")[1] for module in tree.glob(f"usr/lib/k3s-shutdownd/{library}/*.so"))
        assert tags == [f"3{minor}" for minor in range(10, 16)]


def test_the_manual_is_shipped_and_its_links_lead_somewhere(tree: Path) -> None:
    pages = list(tree.glob("usr/share/doc/k3s-shutdownd/**/*.md"))
    assert len(pages) == len(list(PROJECT.glob("docs/**/*.md"))) + 1
    for page in pages:
        for file, anchor in re.findall(r"\]\(([\w./-]+\.md|(?=#))(?:#([\w-]+))?\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / file if file else page).read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (page.name, file, anchor)


def test_every_module_has_bytecode(tree: Path) -> None:
    for source in (tree / "usr/lib/k3s-shutdownd").rglob("*.py"):
        assert (source.parent / f"__pycache__/{source.stem}.{sys.implementation.cache_tag}.pyc").exists()


def test_the_whole_program_imports_from_the_trimmed_libraries_alone(tree: Path) -> None:
    program = """
import importlib, pkgutil, sys
sys.path.append(sys.argv[1])
import k3s_shutdownd
for module in pkgutil.walk_packages(k3s_shutdownd.__path__, "k3s_shutdownd."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
"""
    run(sys.executable, "-IBS", "-c", program, tree / "usr/lib/k3s-shutdownd")


def test_the_libraries_keep_their_licences(tree: Path) -> None:
    for name in ("aiohttp", "kubernetes", "protobuf"):
        assert list(tree.glob(f"usr/lib/k3s-shutdownd/{name}-*.dist-info/**/LICENSE*"))


@pytest.mark.parametrize("script", ["preinst", "postinst", "prerm", "postrm"])
def test_maintainer_scripts_parse(tree: Path, script: str) -> None:
    run("sh", "-n", tree / "DEBIAN" / script)


def test_the_wheel_carries_what_install_needs(tmp_path: Path) -> None:
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    program = """
from pathlib import Path
from k3s_shutdownd.install.system_files import SOURCE, system_files
assert (SOURCE / "packaging/lifecycle.sh").exists()
print(system_files(Path("usr"), str))
"""
    assert run(sys.executable, "-S", "-c", program, cwd=tmp_path) == f"{system_files(Path('usr'), str)}\n"
