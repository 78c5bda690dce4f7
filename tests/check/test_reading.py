import ast
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seawall._check.reading.newer_syntax import lowered

BAD = "import requests\nrequests.get(url)\n"
NEWER = [
    "type Pair[T] = tuple[\n    T, T\n]",
    "def first[\n    T: int,\n](items: list[T]) -> T: ...",
    "class Box[T = int, *Ts = *tuple[int], **P = [int]]: ...",
    "def first[T = dict[str, int]](items): ...",
    'name = f"{row["name"]!r:>{width}}" "tail"',
    'text = f"{", ".join([\n    f"{x}" for x in xs  # each\n])}"',
    'template = t"Hello {name}\\n"',
    "try:\n    pass\nexcept KeyError, ValueError:\n    pass",
    "try:\n    pass\nexcept* KeyError, ValueError:\n    pass",
    "type(x).name = 1\ntype X = int",
]


@pytest.mark.parametrize("source", NEWER)
def test_syntax_up_to_python_3_14_is_read_on_its_own_lines(project, source):
    assert project.write({"app.py": f"\f{source}\n{BAD}".encode()}).defects() == [("app.py", source.count("\n") + 3)]


def test_a_call_inside_a_newer_string_is_seen(project):
    assert project.write({"app.py": 'import requests\nt"{requests.get("url")}"'}).defects() == [("app.py", 2)]


def test_newer_syntax_in_a_file_does_not_blur_its_plain_strings(project):
    source = "import requests\ntype X = int\nrequests.get(f'https://a.example/{one}/{two}/{three}/{four}')"
    assert [each.dependency for each in project.write({"app.py": source}).check().defects] == ["a.example"]


@given(st.lists(st.sampled_from([*NEWER, "x = 'é'", "", "# note"]), max_size=6))
def test_restating_keeps_every_line_in_place(statements):
    source = "\n".join([*statements, "last"])
    assert ast.parse(lowered(source)).body[-1].lineno == source.count("\n") + 1


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf# note\n" + BAD.encode(),
        ("# note\n" + BAD).replace("\n", "\r\n").encode(),
        ("# note\n" + BAD).replace("\n", "\r").encode(),
        ("# coding: latin-1\n" + BAD.replace("\n", "  # é\n", 1)).encode("latin-1"),
        ("pattern = '\\d \u2028'\n" + BAD).encode(),
    ],
)
def test_a_file_as_people_save_it(project, content):
    [finding] = project.write({"app.py": content}).check().defects
    assert (finding.line, finding.code) == (3, "requests.get(url)")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"def broken(:\n", "line 1"),
        (b"print 'two'", "line 1"),
        (b"\xff\xfe = 1", "encoding"),
        (b"x = 1\x00", "null"),
        (b"# coding: nonsense\n", "nonsense"),
        (b"x = 1\n" * 400_000, "larger than 2 MB"),
        (b"x = " + b"(" * 100_000 + b")" * 100_000, "nested too deeply"),
        (b"x = " + b"1 + " * 100_000 + b"1", "nested too deeply"),
        (b"x = a" + b".b" * 1000, "nested too deeply"),
        (b"type X = int\nx = " + b"[" * 5000 + b"]" * 5000, "nested too deeply"),
    ],
    ids=range(10),
)
def test_an_unreadable_file_is_named_and_the_rest_go_on(project, content, reason):
    result = project.write({"odd.py": content, "app.py": BAD}).check()
    [skipped] = result.skipped
    assert skipped.path == "odd.py"
    assert reason in skipped.reason
    assert len(result.defects) == 1


def test_cycles_and_long_chains_end(project):
    chain = "\n".join(f"def f{n}(x): return f{n + 1}(x), f{n + 1}(x)\nv{n + 1} = v{n}" for n in range(1000))
    cycles = "class A(B): x = A.x\nclass B(A): pass\nA().x.get()\nT = Optional[T]\ndef f(x: T): f(x).get(**x)"
    bomb = "a0: &a0 [livenessProbe]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    files = {"a.py": "from b import *\nx.get()", "b.py": "from a import *", "c.py": cycles, "bomb.yaml": bomb}
    started = time.process_time()
    result = project.write({**files, "d.py": f"{chain}\nv1000.get(f0(1))\nx = a{'.b()' * 190}"}).check()
    assert (result.files, result.skipped) == (4, [])
    assert time.process_time() - started < 30


def test_a_very_long_function_ends(project):
    steps = "    order.save()\n    reply = requests.get(url, timeout=1)\n    order.rate = reply.json()\n" * 1000
    source = f"import requests\nfrom django.db import transaction\n@transaction.atomic\ndef rate(order):\n{steps}"
    started = time.process_time()
    assert project.write({"app.py": source}).defects() == [("app.py", 6)]
    assert time.process_time() - started < 30


def test_the_code_is_never_run(project):
    project.write({"app.py": "open('ran', 'w')", "conftest.py": "open('ran', 'w')"}).check()
    assert not (project.root / "ran").exists()


def test_what_is_left_out(project):
    left_out = ["tests/a.py", "test_a.py", "shop/migrations/1.py", "db/env.py", "build/a.py", "env/a.py", "x/gen.py"]
    project.write(dict.fromkeys([*left_out, "vendor/a.py", "x/kept_gen.py", "api/versions/v_1.py"], BAD))
    project.write({".gitignore": "\ufeffbuild/\r\n*gen.py\r\n", "x/.gitignore": "!kept_gen.py", "env/pyvenv.cfg": ""})
    project.write({"db/script.py.mako": "", "pyproject.toml": '[tool.seawall.check]\nexclude = ["vendor/"]'})
    assert project.defects() == [("api/versions/v_1.py", 2), ("x/kept_gen.py", 2)]
    assert "6 defects" in project.run("check", "--include-tests").stdout
    for named in ("tests/a.py", "build", "vendor"):
        assert project.run("check", named).exit_code == 1


@pytest.mark.parametrize("line", ["bin\\", "!", "[z-a]"])
def test_a_gitignore_line_that_git_passes_over_is_passed_over(project, line):
    project.write({".gitignore": f"{line}\nbuild/\n", "build/a.py": BAD, "app.py": BAD})
    assert project.defects() == [("app.py", 2)]


def test_a_script_with_no_suffix_is_python_throughout(project):
    project.write({"job": "import requests\nrequests.get('# seawall: ignore[timeout] in a string')"})
    assert project.run("check", "job").exit_code == 1


@pytest.mark.parametrize(
    ("files", "is_defect"),
    [
        ({"requirements.txt": "redis>=8; python_version >= '3.12'\nredis>=5; python_version < '3.12'"}, True),
        ({"dev-requirements.txt": "redis==8.0.0", "requirements.txt": "redis==5.0.0"}, True),
        ({"requirements.txt": "redis>=4,>=5,>=6,>=7,>=8"}, False),
        ({"requirements.txt": "redis==8.0.0", "pyproject.toml": "[project]\ndependencies = ['redis>=5']"}, False),
    ],
)
def test_the_oldest_version_that_is_allowed_decides(project, files, is_defect):
    assert bool(project.write({**files, "app.py": "import redis\nredis.Redis().get('a')"}).defects()) == is_defect


def test_a_bare_tuple_or_yield_in_a_newer_string(project):
    project.write({"app.py": "import requests\ndef f():\n    return t'{*names,}{yield}{requests.get(url)}'"})
    assert project.defects() == [("app.py", 3)]


def test_a_file_that_is_mostly_commented_out(project):
    comments = "# requests.get('https://a.example/')\n" * 50_000  # Minutes, if the time were quadratic.
    calls = "# seawall: ignore[timeout] a long download\nrequests.get(url)\nrequests.get(url)"
    project.write({"app.py": f"import requests\ntype Url = str\n{comments}{calls}"})
    assert project.defects() == [("app.py", 50_005)]
