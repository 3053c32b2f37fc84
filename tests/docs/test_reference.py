"""Every public name has a full docstring, and its example runs. Tiny models stand in for `gpt2` and its twin."""

import doctest
import inspect
import shutil

import pytest
from docstring_parser import DocstringStyle, parse

import analyses
import interp

pytestmark = pytest.mark.slow

PUBLIC = {
    f"{package.__name__}.{name}": getattr(package, name) for package in (analyses, interp) for name in package.__all__
}
PUBLIC |= {
    f"{owner}.{name}": method
    for owner, kind in PUBLIC.items()
    if inspect.isclass(kind)
    for name, method in inspect.getmembers(kind, inspect.isroutine)
    if name in vars(kind)
    and not name.startswith("_")
    and name not in ("forward", "extra_repr")  # These two are torch's.
}


@pytest.mark.parametrize("name", [name for name, thing in PUBLIC.items() if inspect.isroutine(thing)])
def test_every_argument_and_the_result_are_described(name):
    documented = parse(inspect.getdoc(PUBLIC[name]), DocstringStyle.GOOGLE)
    expected = [parameter for parameter in inspect.signature(PUBLIC[name]).parameters if parameter != "self"]
    assert [parameter.arg_name.lstrip("*") for parameter in documented.params] == expected
    assert documented.returns.description


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(folder, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)  # A folder wins over a Hub name.
    shutil.copytree(folder(), "gpt2")
    shutil.copytree(folder("gpt2-ln-free"), "gpt2:ln-free")
    names = {"analyses": analyses, "interp": interp}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), names, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
