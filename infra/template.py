"""Fills in the SAM template for one zip, and reads it back for the local cloud."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from quickthaw import QuickthawError

FILE = Path(__file__).with_name("template.yaml")
_IMAGE_PROPERTIES = "      PackageType: Image\n      ImageUri: !Ref ImageUri\n"
_IMAGE_PARAMETER = """  ImageUri:
    Type: String
    Description: The image in ECR, built with --target lambda. Give each build a new tag
"""

Json = Any


def beside(zip_file: Path) -> Path:
    """Returns the path of a zip's template."""
    return zip_file.with_suffix(".yaml")


def naming(model: str, models: str = "", draft: str = "") -> dict[str, str]:
    """Returns the template values that set the functions' model and draft, or their --models."""
    return {
        f"Resources.{function}.Properties.Environment.Variables.QUICKTHAW_{name}": value
        for function in ("Api", "Worker")
        for name, value in (("MODEL", model), ("MODELS", models), ("DRAFT", draft))
    }


def filled(text: str, values: Mapping[str, Json]) -> str:
    """Returns the YAML text with the values at those dotted paths replaced. Comments are kept."""
    root, places = yaml.compose(text, yaml.SafeLoader), []
    for path, value in values.items():
        node: Any = root
        for name in path.split("."):
            node = {key.value: child for key, child in node.value}[name]
        places.append(
            (node.start_mark.index, node.end_mark.index, json.dumps(value, ensure_ascii=False))
        )
    for start, stop, replacement in sorted(places, reverse=True):
        text = text[:start] + replacement + text[stop:]
    return text


def for_image() -> str:
    """Returns the template's text for functions that run a container image in place of the zip."""
    text = FILE.read_text("utf-8")
    text = re.sub(r"(?m)^ +(CodeUri|Runtime|Handler|AWS_LAMBDA_EXEC_WRAPPER): .*\n", "", text)
    function = "    Type: AWS::Serverless::Function\n    Properties:\n"
    text = text.replace(function, function + _IMAGE_PROPERTIES)
    return text.replace("\nParameters:\n", f"\nParameters:\n{_IMAGE_PARAMETER}")


def set_aside(path: Path) -> Path:
    """Copies a file that the user may have edited, and returns the copy's path."""
    names = (path.with_name(f"{path.name}.{n}.old") for n in range(1, 1 << 30))
    shutil.copy2(path, copy := next(name for name in names if not name.exists()))
    return copy


def write(path: Path, values: Mapping[str, Json], text: str | None = None) -> Path | None:
    """Writes the template. If the old one had the user's edits, returns where they are kept."""
    fresh, kept = filled(text or FILE.read_text("utf-8"), values), None
    if path.is_file():
        try:
            is_unedited = filled(path.read_text("utf-8"), values) == fresh
        except (yaml.YAMLError, LookupError, AttributeError, ValueError, TypeError):
            is_unedited = False
        if not is_unedited:
            kept = set_aside(path)
    path.write_text(fresh, "utf-8")
    return kept


class _Loader(yaml.SafeLoader):
    """Reads `!Ref X` as {"Ref": "X"}."""


def _intrinsic(loader: _Loader, name: str, node: yaml.Node) -> Json:
    if isinstance(node, yaml.SequenceNode):
        return {name: loader.construct_sequence(node, deep=True)}
    return {name: node.value}


_Loader.add_multi_constructor("!", _intrinsic)


class Stack:
    """Reads a template, with its parameters at their defaults."""

    def __init__(self, path: Path) -> None:
        try:
            self._document = yaml.load(path.read_bytes(), _Loader) or {}
            self.resources: dict[str, Json] = self._document["Resources"]
        except (OSError, yaml.YAMLError, LookupError, TypeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
            if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
                cause = f"line {error.problem_mark.line + 1}: {error.problem}"
            raise QuickthawError(
                f"the template {path} cannot be read ({cause}); mend it, or package again"
            ) from error

    def of_type(self, kind: str) -> dict[str, Json]:
        """Returns the properties of each resource of one type, by the resource's name."""
        found = ((n, r) for n, r in self.resources.items() if r["Type"] == f"AWS::{kind}")
        return {name: resource.get("Properties", {}) for name, resource in found}

    def functions(self) -> dict[str, Json]:
        """Returns each function's properties, merged with the template's `Globals`."""
        shared, functions = self._document["Globals"]["Function"], {}
        for name, own in self.of_type("Serverless::Function").items():
            both = (each.get("Environment", {}).get("Variables", {}) for each in (shared, own))
            functions[name] = shared | own | {"Variables": next(both) | next(both)}
        return functions

    def resolved(self, value: Json, made: Mapping[str, str]) -> str:
        """Evaluates a `Ref`, `GetAtt` or `Sub`. `made` has the value of each resource's `Ref`."""
        known = {n: p.get("Default", "") for n, p in self._document["Parameters"].items()}
        known |= made
        try:
            match value:
                case {"Ref": name} | {"GetAtt": name}:
                    return str(known[name])
                case {"Sub": str(text)}:
                    return re.sub(r"\$\{(.+?)\}", lambda match: str(known[match[1]]), text)
                case dict():
                    raise KeyError(value)
        except KeyError as error:
            raise QuickthawError(
                f"the local cloud has nothing for {error} in the template; write the value out"
            ) from None
        return str(value)
