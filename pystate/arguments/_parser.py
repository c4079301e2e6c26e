import dataclasses
import os
import re
import sys
import warnings
from argparse import Action, ArgumentDefaultsHelpFormatter, ArgumentParser
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from pystate.arguments._args_file import split_arguments
from pystate.arguments._convert import Mismatch, choices_of, convert, convert_fields, show, suggest
from pystate.arguments._fields import Field, fields_of, members_of
from pystate.arguments._files import load_json, read_text
from pystate.arguments._options import options_for
from pystate.arguments._words import NULLS, Word

PathLike = str | os.PathLike[str]


class HfArgumentParser(ArgumentParser):
    """An ArgumentParser with an option for each field of some dataclasses, which it fills.

    A value gets its field's declared type, from a command line, a dict or a file. A dataclass's
    `_argument_group_name` heads its options in the help. `kwargs` are those of ArgumentParser, but
    `allow_abbrev` is False unless it is given.
    """

    def __init__(self, dataclass_types: type | Iterable[type] | None = None, **kwargs: Any) -> None:
        kwargs.setdefault("formatter_class", ArgumentDefaultsHelpFormatter)
        kwargs.setdefault("allow_abbrev", False)
        super().__init__(**kwargs)
        # argparse would take -1e-4 for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d|-inf$")
        self._options: dict[Action, Field] = {}
        self._made_defaults: dict[str, Any] = {}
        self._args_files: dict[Path, list[str]] = {}

        if dataclass_types is not None and not isinstance(dataclass_types, Iterable):
            dataclass_types = [dataclass_types]
        self.dataclass_types = list(dataclass_types or ())
        for kind in self.dataclass_types:
            if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
                raise TypeError(f"HfArgumentParser takes dataclass types, but got {show(kind)}.")
        for kind in self.dataclass_types:
            self._add_dataclass_arguments(kind)

    def parse_args_into_dataclasses(
        self,
        args: Sequence[str] | None = None,
        return_remaining_strings: bool = False,
        look_for_args_file: bool = True,
        args_filename: PathLike | None = None,
        args_file_flag: str | None = None,
    ) -> tuple[Any, ...]:
        """An instance of each dataclass; then a Namespace, if other options were added.

        Args:
            args: The command line, by default this program's.
            return_remaining_strings: Append a list of the unknown arguments, instead of raising.
            look_for_args_file: Read the file that is named like the script, with the suffix .args.
            args_filename: Read this file instead.
            args_file_flag: A flag, such as "--config", with which users name further files.
                Later files win over earlier ones, and the command line over all.
        """
        words = list(sys.argv[1:] if args is None else args)
        try:
            words = self._add_files(words, look_for_args_file, args_filename, args_file_flag)
            namespace, remaining = self.parse_known_args(words)
            if remaining and not return_remaining_strings:
                flags = [word.partition("=")[0] for word in remaining if word.startswith("-")]
                raise ValueError(
                    f"Some specified arguments are not used by the HfArgumentParser: {remaining}."
                    f"{suggest(flags, self._option_string_actions)}{self._origin_of(remaining)}"
                )
        finally:
            self._args_files = {}

        values = vars(namespace)
        fields = [fields_of(kind) for kind in self.dataclass_types]
        outputs = [
            kind(**self._arguments_from(values, own))
            for kind, own in zip(self.dataclass_types, fields, strict=True)
        ]
        for field in (field for own in fields for field in own):
            values.pop(field.name, None)
        return (
            *outputs,
            *[namespace] * bool(values),
            *[remaining] * bool(return_remaining_strings),
        )

    def parse_dict(
        self, args: Mapping[str, Any], allow_extra_keys: bool = False
    ) -> tuple[Any, ...]:
        """An instance of each dataclass. A key that is no field is an error, unless allowed."""
        return self._build(self._convert(args, allow_extra_keys))

    def parse_json_file(
        self, json_file: PathLike, allow_extra_keys: bool = False
    ) -> tuple[Any, ...]:
        """`parse_dict` of a JSON file."""
        return self._parse_file(json_file, load_json, allow_extra_keys)

    def parse_yaml_file(
        self, yaml_file: PathLike, allow_extra_keys: bool = False
    ) -> tuple[Any, ...]:
        """`parse_dict` of a YAML file."""
        from pystate.arguments._yaml import load_yaml  # most programs never pay for this import

        return self._parse_file(yaml_file, load_yaml, allow_extra_keys)

    def format_usage(self) -> str:
        return self._format_safely(super().format_usage)

    def format_help(self) -> str:
        return self._format_safely(super().format_help)

    def error(self, message: str) -> NoReturn:
        super().error(message + self._origin_of(re.split(r"[\s/:,']+", message)))

    def _add_dataclass_arguments(self, dtype: type) -> None:
        title = getattr(dtype, "_argument_group_name", None)
        group = self if title is None else self.add_argument_group(title)
        kinds = [dtype, *self.dataclass_types]
        all_names = {field.name for kind in kinds for field in dataclasses.fields(kind)}
        for field in fields_of(dtype):
            for flags, options in options_for(field, all_names):
                action = group.add_argument(*flags, **options)
                self._options[action] = field
                if field.default_factory is not dataclasses.MISSING:
                    self._made_defaults[field.name] = action.default

    def _add_files(
        self, words: list[str], beside_script: bool, filename: PathLike | None, flag: str | None
    ) -> list[str]:
        if self.add_help and {"-h", "--help"} & set(words):
            return words  # which must print, whatever is in the files
        paths = []
        if filename and Path(filename).exists():
            paths.append(Path(filename))
        elif filename:
            warnings.warn(f"args_filename {str(filename)!r} does not exist.", stacklevel=3)
        elif beside_script and sys.argv and Path(sys.argv[0]).name:
            paths += filter(Path.is_file, [Path(sys.argv[0]).with_suffix(".args")])
        if flag:
            finder = ArgumentParser(self.prog, add_help=False, allow_abbrev=False)
            finder.add_argument(flag, dest="paths", type=Path, action="append", default=[])
            found, words = finder.parse_known_args(words)
            paths += found.paths
        for path in paths:
            with _reading(path):
                self._args_files[path] = split_arguments(read_text(path))
        return [*(word for path in paths for word in self._args_files[path]), *words]

    def _origin_of(self, words: list[str]) -> str:
        files = [
            str(path)
            for path, own in self._args_files.items()
            if {*own, *(word.partition("=")[0] for word in own)} & set(words)
        ]
        return f" (see {', '.join(files)})" if files else ""

    def _arguments_from(self, values: dict[str, Any], fields: list[Field]) -> dict[str, Any]:
        arguments = {}
        for field in fields:
            value = values.get(field.name, dataclasses.MISSING)
            if value is self._made_defaults.get(field.name, dataclasses.MISSING):
                continue  # so that the factory makes each instance its own
            if any(choices_of(member) for member in members_of(field.hint)):
                with suppress(Mismatch):  # a default of another type is the author's choice
                    value = convert(value, field.hint, field.name)
            arguments[field.name] = value
        return arguments

    def _parse_file(
        self, path: PathLike, load: Callable[[str], Any], allow_extra_keys: bool
    ) -> tuple[Any, ...]:
        with _reading(path):
            values = load(read_text(path))
            arguments = self._convert({} if values is None else values, allow_extra_keys)
        return self._build(arguments)

    def _convert(self, values: Any, allow_extra_keys: bool) -> list[dict[str, Any]]:
        if not hasattr(values, "keys"):
            raise ValueError(f"expected a mapping, as in `name: value`, but found {show(values)}.")
        fields = [fields_of(kind) for kind in self.dataclass_types]
        names = {field.name for own in fields for field in own}
        unknown = sorted(str(key) for key in values.keys() if key not in names)  # noqa: SIM118
        if unknown and not allow_extra_keys:
            raise ValueError(
                f"Some keys are not used by the HfArgumentParser: {unknown[:50]}."
                f"{suggest(unknown, names)}"
            )
        try:
            return [convert_fields(own, values) for own in fields]
        except Mismatch as error:
            raise ValueError(str(error)) from None

    def _build(self, arguments: list[dict[str, Any]]) -> tuple[Any, ...]:
        return tuple(kind(**own) for kind, own in zip(self.dataclass_types, arguments, strict=True))

    def _format_safely(self, format: Callable[[], str]) -> str:
        try:
            text = format()
        except AssertionError:  # argparse cannot wrap a usage line with certain brackets in it
            self.usage = "%(prog)s [options]"
            text = format()
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        return text.encode(encoding, "backslashreplace").decode(encoding)

    def _get_values(self, action: Action, arg_strings: list[str]) -> Any:
        # Here and not in action.type, which scripts expect to be plain `int`.
        field = self._options.get(action)
        if field and len(arg_strings) == 1 and str(arg_strings[0]).lower() in NULLS:
            with suppress(Mismatch):
                if convert(Word(arg_strings[0]), field.hint, field.name) is None:
                    return None
        return super()._get_values(action, arg_strings)

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        # argparse completes -l to -lr even where abbreviations are off.
        found = super()._get_option_tuples(option_string)
        return [one for one in found if self.allow_abbrev or option_string.startswith(one[1])]


@contextmanager
def _reading(path: PathLike) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None
