"""What keeps the shape: fakes that fit the real interfaces, and time that has one owner."""

import ast
import inspect
from pathlib import Path

import pytest

import k3s_shutdownd
from k3s_shutdownd.node import interfaces
from tests import manual
from tests.unit import fakes

PACKAGE = Path(k3s_shutdownd.__file__).parent
RATIOS = {"_NEAR_MISS"}
FAKES = {"Reports": "FakeReports", **dict.fromkeys(("Servers", "OwnNode", "OwnPods"), "_Api")}
INTERFACES = [
    interface
    for interface in vars(interfaces).values()
    if inspect.isclass(interface) and interface.__module__ == interfaces.__name__
]


def shape(member):
    if isinstance(member, property):
        return property
    parameters = [(each.name, each.kind, each.default) for each in inspect.signature(member).parameters.values()]
    return inspect.iscoroutinefunction(member), parameters


@pytest.mark.parametrize("interface", INTERFACES, ids=lambda interface: interface.__name__)
def test_fake_fits_its_seam(interface):
    fake = getattr(fakes, FAKES.get(interface.__name__, f"_{interface.__name__}"))
    members = {name: member for name, member in inspect.getmembers(interface) if not name.startswith("_")}
    assert members and {name: shape(getattr(fake, name)) for name in members} == {
        name: shape(member) for name, member in members.items()
    }


def test_only_the_timetable_divides_time():
    def is_fraction(node):
        operands = (node.left, node.right) if isinstance(node, ast.BinOp) else ()
        numbers = [each for each in operands if isinstance(each, ast.Constant) and isinstance(each.value, int | float)]
        return numbers and isinstance(node.op, ast.Div | ast.Mult)

    files = [*PACKAGE.glob("shutdown/**/*.py"), *PACKAGE.glob("daemon/*.py"), PACKAGE / "plan/timing.py"]
    dividing = {file.name for file in files if any(map(is_fraction, ast.walk(ast.parse(file.read_text()))))}
    assert dividing == {"timing.py"}


def test_every_fixed_time_is_in_one_module():
    def is_number(node):
        return isinstance(node, ast.Constant) and type(node.value) in (int, float) and node.value != 0

    def fixed_times(tree):
        constants = [node for node in tree.body if isinstance(node, ast.Assign) and is_number(node.value)]
        yield from (node for node in constants if type(node.value.value) is float and node.targets[0].id not in RATIOS)
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            is_a_wait = ast.unparse(call.func).rpartition(".")[2] in ("sleep", "within", "result_within", "spare")
            timeouts = [keyword.value for keyword in call.keywords if keyword.arg == "timeout"]
            yield from filter(is_number, [*(call.args if is_a_wait else ()), *timeouts])

    files = {file.name for file in PACKAGE.rglob("*.py") if any(fixed_times(ast.parse(file.read_text())))}
    assert files == {"timeouts.py"}


def test_no_method_hides_a_name_that_its_class_annotates_with():
    """Since Python 3.14 an annotation is looked up when it is read, by which time the class has all its methods."""

    def hidden(cls):
        methods = [node for node in cls.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
        arguments = [node for method in methods for node in ast.walk(method.args)]
        annotations = [getattr(node, "annotation", None) for node in (*cls.body, *arguments)]
        annotations += [method.returns for method in methods]
        used = {node.id for each in annotations if each for node in ast.walk(each) if isinstance(node, ast.Name)}
        return used & {method.name for method in methods}

    nodes = [node for file in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    assert [(node.name, name) for node in nodes if isinstance(node, ast.ClassDef) for name in hidden(node)] == []


def test_the_manual_has_the_table_of_rules_that_the_code_has():
    assert manual.TABLE.findall(manual.PAGE.read_text()) == [manual.table()], "run `make manual`"


def test_the_users_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in manual.PAGE.parent.glob("*.md")) <= 10_000
