import json
import subprocess

import pytest

BAD = "import requests\n\ndef rates():\n    return requests.get('https://rates.example/')\n"


def git(project, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *identity, *arguments], cwd=project.root, check=True, capture_output=True, timeout=60)


def commit(project, files):
    project.write(files)
    git(project, "add", "-A")
    git(project, "commit", "-m", "A change")


@pytest.fixture
def repository(project):
    git(project, "init", "-b", "main")
    commit(project, {"shop/app.py": BAD, ".gitattributes": "shop export-ignore"})
    return project


def added(project, *arguments):
    result = project.run("check", "--diff", "main", "--format", "json", *arguments)
    found = [
        (each["path"], each["line"]) for each in json.loads(result.stdout)["findings"] if each["rule"] == "timeout"
    ]
    assert result.exit_code == bool(found)
    return found


def test_moved_lines_and_renamed_files_and_functions_add_nothing(repository):
    assert added(repository.write({"shop/app.py": "# Moved.\n\n" + BAD.replace("'", '"')})) == []
    (repository.root / "shop").rename(repository.root / "store")
    assert added(repository) == added(repository, "store") == []
    assert added(repository.write({"store/app.py": BAD.replace("def rates", "def prices")})) == []


def test_a_new_option_on_an_old_call_adds_nothing(repository):
    assert added(repository.write({"shop/app.py": BAD.replace("/')", "/', params=query)")})) == []


def test_a_copy_and_a_look_alike_are_new(repository):
    above = BAD.replace("    return", "    requests.get('https://rates.example/new')\n    return")
    repository.write({"shop/app.py": above, "a_copy.py": BAD})
    assert added(repository) == [("a_copy.py", 4), ("shop/app.py", 4)]
    assert added(repository, "a_copy.py") == [("a_copy.py", 4)]


def test_a_change_in_one_file_can_add_a_finding_in_another(repository):
    uses = "import requests\nfrom limits import WAIT\nrequests.get(url, timeout=WAIT)"
    commit(repository, {"limits.py": "WAIT = 2", "uses.py": uses})
    assert added(repository.write({"limits.py": "WAIT = None"})) == [("uses.py", 3)]


def test_what_the_base_mended_since_is_not_blamed_on_the_branch(repository):
    git(repository, "branch", "work")
    commit(repository, {"shop/app.py": "x = 1"})
    git(repository, "checkout", "work")
    assert added(repository) == []


def test_the_working_tree_and_git_are_untouched(repository):
    def state():
        return {
            path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in repository.root.rglob("*")
        }

    repository.write({"new.py": BAD})
    before = state()
    assert added(repository) == [("new.py", 4)]
    assert state() == before


def test_old_defects_do_not_count_as_a_pass(repository):
    assert "Passes" not in repository.run("check", "--diff", "main").stdout


@pytest.mark.parametrize("base", ["nowhere", "--output=x", ""])
def test_an_unknown_base_stops_the_run(repository, base):
    result = repository.run("check", f"--diff={base}")
    assert result.exit_code == 2
    assert "--diff cannot find" in result.stderr


def test_a_base_with_no_common_history_gets_a_warning(repository):
    git(repository, "checkout", "--orphan", "work")
    commit(repository, {"other.py": "x = 1"})
    assert "no commit in common" in repository.run("check", "--diff", "main").stderr


def test_a_defect_mended_in_one_file_does_not_excuse_a_new_one_in_another(repository):
    call = "import requests\n\ndef main():\n    return requests.get('https://a.example/'{})\n"
    commit(repository, {"a.py": call.format("")})
    repository.write({"a.py": call.format(", timeout=1"), "b.py": call.format(", params=query")})
    assert added(repository) == [("b.py", 4)]
