"""Getting into another Python program: its environment, the chained `sitecustomize` and the import hooks."""

import importlib
import importlib.util
import os
import subprocess
import sys

import pytest

from seawall._startup.import_hooks import when_imported
from seawall._startup.launch import CannotStart, check_command, environment


def test_a_callback_runs_once_when_its_module_is_imported(tmp_path, monkeypatch):
    (tmp_path / "watched_module.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    when_imported("watched_module", lambda module: seen.append(module.VALUE))
    assert importlib.util.find_spec("watched_module")
    assert seen == []

    module = importlib.reload(importlib.import_module("watched_module"))
    assert seen == [7]
    assert type(module.__loader__).__name__ == "SourceFileLoader"

    when_imported("watched_module", seen.append)
    assert seen == [7, sys.modules.pop("watched_module")]


def test_a_hook_that_fails_stops_the_program():
    env = environment("seawall._no_such_hook", os.environ)
    done = subprocess.run([sys.executable, "-c", "print('ran')"], env=env, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (2, "")
    assert "could not start" in done.stderr


def test_a_launcher_with_its_own_sitecustomize_keeps_both(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    program = "import sys; print('seawall._startup' in sys.modules, 'seawall' in sys.modules)"
    launcher = (
        "import os, sys;"
        f"os.environ['PYTHONPATH'] = {str(tmp_path)!r} + os.pathsep + os.environ['PYTHONPATH'];"
        f"os.execl(sys.executable, sys.executable, '-c', {program!r})"
    )
    env = environment("", os.environ)
    done = subprocess.run([sys.executable, "-c", launcher], env=env, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("theirs\nTrue False\n", "")


@pytest.mark.parametrize("options", ["-I app.py", "-uE app.py", "-X dev -S app.py", "-Wignore -I -m app"])
def test_options_that_switch_the_hooks_off_are_refused(options):
    with pytest.raises(CannotStart, match="cannot get in"):
        check_command(["env", sys.executable, *options.split()])


@pytest.mark.parametrize("options", ["app.py -I", "-m app -E", "-Wignore::ImportWarning app.py", "-uc -S"])
def test_the_programs_own_options_are_not_pythons(options):
    assert check_command([sys.executable, *options.split()]) is None


def test_a_script_whose_first_line_isolates_python_is_refused(tmp_path):
    script = tmp_path / "serve"
    script.write_text("#!/usr/bin/python3 -sE\n")
    script.chmod(0o755)
    with pytest.raises(CannotStart, match="starts Python with -E"):
        check_command([str(script)])


def test_a_missing_program_is_named():
    with pytest.raises(CannotStart, match="no-such-program was not found"):
        check_command(["no-such-program"])
