"""What was released keeps working. Add to the files in `released/`, but never edit or remove."""

import ast
import inspect
import pkgutil
import shutil
import subprocess
import sys
from inspect import Parameter
from pathlib import Path

import pytest
import typer

from sharedparts.cli.commands import app

RELEASED = Path(__file__).parent / "released"
NEW_DEFAULTS = {
    ("sharedparts:SharedParts.__init__", "inference"): "auto",
    # None means the same for every released model.
    ("sharedparts:SharedParts.__init__", "features"): None,
    ("sharedparts.features:Vocabulary.__init__", "features"): None,
    ("sharedparts:SharedParts.detect", "scales"): None,
    ("detect", "--scales VALUE VALUE"): None,
    # Plots show the best chain, unless they are given another.
    **{
        (f"sharedparts.plots:{name}", "chain"): None
        for name in [
            *("category_parts", "explanation", "part_patches", "photo_parts"),
            *("position_check", "sharing_matrix", "word_check"),
        ]
    },
    ("sharedparts:SharedParts.__init__", "max_draws_mb"): 64,
    ("fit", "--inference VALUE"): "auto",
}
REQUIRED = Parameter.empty
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
STARRED = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def entries(name):
    lines = (RELEASED / name).read_text("utf-8").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def default_faults(owner, name, old, new):
    if old is not REQUIRED and new is REQUIRED:
        yield f"{owner}: {name} is now required"
    elif old not in (REQUIRED, ..., new) and NEW_DEFAULTS.get((owner, name), old) != new:
        yield f"{owner}: {name} defaults to {new!r}, not {old!r}"


def parameter_faults(owner, released, function):
    today = list(inspect.signature(function).parameters.values())
    by_name = {new.name: new for new in today if new.kind in NAMED}
    by_place = dict(enumerate(new for new in today if new.kind in POSITIONAL))
    matched = []
    for place, old in enumerate(inspect.signature(released).parameters.values()):
        if old.kind in STARRED:
            if old.kind not in [new.kind for new in today]:
                yield f"{owner}: {old} is gone"
            continue
        new = by_name.get(old.name) if old.kind in NAMED else by_place.get(place)
        if new is None:
            yield f"{owner}: {old.name} is gone"
            continue
        matched.append(new)
        if old.kind in POSITIONAL and by_place.get(place) is not new:
            yield f"{owner}: {old.name} has moved"
        yield from default_faults(owner, old.name, old.default, new.default)
    for new in today:
        if new not in matched and new.kind not in STARRED and new.default is REQUIRED:
            yield f"{owner}: {new.name} is new and required"


def find(name):
    """The object at `module:dotted.name`. A field without a default is only on instances."""
    owner, _, last = name.rpartition(".")
    if ":" in owner and last in getattr(pkgutil.resolve_name(owner), "__dataclass_fields__", ()):
        return None
    return pkgutil.resolve_name(name)


def name_faults(lines):
    for line in lines:
        head, _, parameters = line.removesuffix(")").partition("(")
        key, _, name = head.rpartition(" in ")
        try:
            found = find(name)
        except (ImportError, AttributeError):
            yield f"{name} is gone"
            continue
        if key:
            if key not in (found() if line.endswith("()") else found):
                yield f"{name}: {key} is gone"
        elif line.endswith(")"):
            yield from parameter_faults(name, eval(f"lambda {parameters}: None"), found)


def usages(command):
    """Each way to write one of the command's arguments and flags, and its parameter."""
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        count = 0 if getattr(each, "is_flag", False) else abs(each.nargs)
        values = " VALUE" * count + "..." * (each.multiple or each.nargs < 0)
        flags = [*each.opts, *each.secondary_opts]
        for name in [f"argument-{arguments.index(each) + 1}"] if each in arguments else flags:
            yield name + values, each


def default_of(parameter):
    default = REQUIRED if parameter.required else parameter.default
    return str(default) if isinstance(default, Path) else default


def command_faults(lines, app):
    released = {}
    for line in lines:
        command, usage = line.split(" ", 1)
        usage, _, default = usage.partition(" = ")
        released.setdefault(command, {})[usage] = ast.literal_eval(default) if default else REQUIRED
    commands = typer.main.get_command(app).commands
    for command, defaults in released.items():
        today = dict(usages(commands[command])) if command in commands else {}
        for usage, old in defaults.items():
            if usage in today:
                yield from default_faults(command, usage, old, default_of(today[usage]))
            else:
                yield f"{command}: {usage} is gone"
        matched = [today.get(usage) for usage in defaults]
        for usage, new in today.items():
            if new.required and new not in matched:
                yield f"{command}: {usage} is new and required"


@pytest.mark.parametrize("listing", ["names.txt", "names_e422bf3.txt"])
def test_released_names_take_their_arguments(listing):
    assert list(name_faults(entries(listing))) == []


@pytest.mark.parametrize("listing", ["commands.txt", "commands_e422bf3.txt"])
def test_released_commands_take_their_flags(listing):
    assert list(command_faults(entries(listing), app)) == []


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(RELEASED.glob("*.py.txt")), ids=lambda path: path.name)
def test_released_code_runs(script, toys, tmp_path, monkeypatch):
    shutil.copytree(toys, tmp_path / "photos")
    shutil.copyfile(script, tmp_path / "page.py")
    monkeypatch.setenv("MPLBACKEND", "agg")
    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[-3000:]


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("sharedparts:lost", "sharedparts:lost is gone"),
        ("sharedparts.lost:load", "sharedparts.lost:load is gone"),
        ("sharedparts.model:Priors.lost", "sharedparts.model:Priors.lost is gone"),
        ("lost in sharedparts.inference:algorithms()", "algorithms: lost is gone"),
        ("sharedparts.features.photos:read_photo(path, lost=0)", "read_photo: lost is gone"),
    ],
)
def test_a_lost_name_is_reported(line, fault):
    [found] = name_faults([line])
    assert found.endswith(fault)


@pytest.mark.parametrize(
    ("today", "faults"),
    [
        (lambda a=0, b=1, new=0, c=2: None, []),
        (lambda a, b=1: None, ["c is gone"]),
        (lambda a, /, b=1, *, c=2: None, ["a is gone", "a is new and required"]),
        (lambda a, new=0, b=1, *, c=2: None, ["b has moved"]),
        (lambda a, *, b=1, c=2: None, ["b has moved"]),
        (lambda a, b, *, c=2: None, ["b is now required"]),
        (lambda a, b=1, *, c=3: None, ["c defaults to 3, not 2"]),
        (lambda a, b=1, *, c=2, new: None, ["new is new and required"]),
    ],
)
def test_only_additions_to_a_signature_pass(today, faults):
    found = parameter_faults("f", lambda a, b=1, *, c=2: None, today)
    assert list(found) == [f"f: {fault}" for fault in faults]


def test_only_additions_to_a_command_pass():
    today = typer.Typer()
    today.callback()(lambda: None)  # Or a lone command would have no name.

    @today.command()
    def fit(data: str, more: str, parts: int = 2, seed: int = 0, new: int = 0):
        pass

    released = [
        "fit argument-1 VALUE",
        "fit --parts VALUE = 1",
        "fit --seed VALUE = 0",
        "fit --lost = False",
        "lost argument-1 VALUE",
    ]
    assert list(command_faults(released, today)) == [
        "fit: --parts VALUE defaults to 2, not 1",
        "fit: --lost is gone",
        "fit: argument-2 VALUE is new and required",
        "lost: argument-1 VALUE is gone",
    ]
