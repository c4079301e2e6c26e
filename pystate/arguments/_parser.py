"""`HfArgumentParser`, which fills dataclasses from a command line, a dict or a config file."""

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
    """An ArgumentParser that has an option for each field of some dataclasses, and fills them.

    A value is converted to its field's declared type, whether it comes from a command line, a dict
    or a file. A field `batch_size` gets the flags `--batch_size` and `--batch-size`, and a bool
    field that defaults to True also gets a `--no_` flag. If a dataclass has an
    `_argument_group_name`, its options appear under that heading in the help.

    Args:
        dataclass_types: One dataclass type, or several. With None, the parser starts with no
            fields.
        **kwargs: Passed to `argparse.ArgumentParser`. Here `allow_abbrev` defaults to False, and
            the help shows default values.

    Raises:
        TypeError: An item of `dataclass_types` is not a dataclass type.
        RuntimeError: A field's type annotation cannot be resolved.

    Example:
        >>> from dataclasses import dataclass
        >>> from pystate import HfArgumentParser
        >>> @dataclass
        ... class Config:
        ...     lr: float = 1e-3
        ...     fp16: bool = False
        >>> parser = HfArgumentParser(Config)
        >>> parser.parse_args_into_dataclasses(["--lr", "1e-4", "--fp16"])
        (Config(lr=0.0001, fp16=True),)
        >>> parser.parse_dict({"lr": "0.5"})
        (Config(lr=0.5, fp16=False),)
    """

    def __init__(self, dataclass_types: type | Iterable[type] | None = None, **kwargs: Any) -> None:
        kwargs.setdefault("formatter_class", ArgumentDefaultsHelpFormatter)
        kwargs.setdefault("allow_abbrev", False)
        super().__init__(**kwargs)
        # argparse would take -1e-4 for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d|-inf$")
        self._options: dict[Action, Field] = {}
        self._factory_defaults: dict[str, Any] = {}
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
        """Parse a command line, and any .args files, into an instance of each dataclass.

        Later files override earlier ones, and the command line overrides all files.

        Args:
            args: The words of the command line. None means `sys.argv[1:]`.
            return_remaining_strings: Return unknown arguments instead of raising an error.
            look_for_args_file: Read the file that has the script's name and the suffix .args, if it
                exists.
            args_filename: A file to read instead of that one, or None. A missing file warns.
            args_file_flag: A flag, such as "--config", with which users name further files, or
                None.

        Returns:
            A tuple with the instances, in the order of `dataclass_types`. A Namespace follows if
            options were added with `add_argument`. With `return_remaining_strings`, the list of
            unknown arguments comes last.

        Raises:
            ValueError: An argument is unknown, or an .args file is malformed.
            OSError: A file that was named with `args_file_flag` cannot be read.
            SystemExit: A value is invalid or a required option is missing, as in argparse.
        """
        words = list(sys.argv[1:] if args is None else args)
        try:
            words = self._prepend_args_files(
                words, look_for_args_file, args_filename, args_file_flag
            )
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
            kind(**self._arguments_from(values, class_fields))
            for kind, class_fields in zip(self.dataclass_types, fields, strict=True)
        ]
        for field in (field for class_fields in fields for field in class_fields):
            values.pop(field.name, None)
        if values:
            outputs.append(namespace)
        if return_remaining_strings:
            outputs.append(remaining)
        return tuple(outputs)

    def parse_dict(
        self, args: Mapping[str, Any], allow_extra_keys: bool = False
    ) -> tuple[Any, ...]:
        """Fill an instance of each dataclass from a mapping.

        Args:
            args: The values by field name. Each is converted to its field's type.
            allow_extra_keys: Ignore keys that name no field, instead of raising an error.

        Returns:
            A tuple with the instances, in the order of `dataclass_types`.

        Raises:
            ValueError: A key is unknown, a required field is missing, or a value does not fit its
                type.
        """
        return self._build(self._convert(args, allow_extra_keys))

    def parse_json_file(
        self, json_file: PathLike, allow_extra_keys: bool = False
    ) -> tuple[Any, ...]:
        """Fill an instance of each dataclass from a JSON file, as `parse_dict` does.

        Args:
            json_file: The path of a file that holds one JSON object, or is empty.
            allow_extra_keys: Ignore keys that name no field, instead of raising an error.

        Returns:
            A tuple with the instances, in the order of `dataclass_types`.

        Raises:
            ValueError: The file is malformed or too large, repeats a key, or has content that
                `parse_dict` would reject. The message names the file.
            OSError: The file cannot be read.
        """
        return self._parse_file(json_file, load_json, allow_extra_keys)

    def parse_yaml_file(
        self, yaml_file: PathLike, allow_extra_keys: bool = False
    ) -> tuple[Any, ...]:
        """Fill an instance of each dataclass from a YAML file, as `parse_dict` does.

        An unquoted value is read by its field's type, so `1e-4` is a float for a float field, and
        `no` stays text for a str field. Tags that would build Python objects are rejected.

        Args:
            yaml_file: The path of a file that holds one YAML mapping, or is empty.
            allow_extra_keys: Ignore keys that name no field, instead of raising an error.

        Returns:
            A tuple with the instances, in the order of `dataclass_types`.

        Raises:
            ValueError: The file is malformed or too large, repeats a key, or has content that
                `parse_dict` would reject. The message names the file.
            OSError: The file cannot be read.
        """
        from pystate.arguments._yaml import load_yaml  # Most programs never need PyYAML.

        return self._parse_file(yaml_file, load_yaml, allow_extra_keys)

    def format_usage(self) -> str:
        """Return the usage line, with the characters that stdout cannot encode escaped."""
        return self._format_safely(super().format_usage)

    def format_help(self) -> str:
        """Return the help text, with the characters that stdout cannot encode escaped."""
        return self._format_safely(super().format_help)

    def error(self, message: str) -> NoReturn:
        """Print the usage and `message`, naming any .args file involved, and exit with status 2."""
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
                    self._factory_defaults[field.name] = action.default

    def _prepend_args_files(
        self, words: list[str], beside_script: bool, filename: PathLike | None, flag: str | None
    ) -> list[str]:
        """Return the words of all .args files, followed by those of the command line."""
        if self.add_help and {"-h", "--help"} & set(words):
            return words  # The help must print even if a file is malformed.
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
            parsed, words = finder.parse_known_args(words)
            paths += parsed.paths
        for path in paths:
            with _naming_file(path):
                self._args_files[path] = split_arguments(read_text(path))
        return [*(word for path in paths for word in self._args_files[path]), *words]

    def _origin_of(self, words: list[str]) -> str:
        """Return " (see FILE)" for the .args files that hold any of these words, or else ""."""
        files = [
            str(path)
            for path, file_words in self._args_files.items()
            if {*file_words, *(word.partition("=")[0] for word in file_words)} & set(words)
        ]
        return f" (see {', '.join(files)})" if files else ""

    def _arguments_from(self, values: dict[str, Any], fields: list[Field]) -> dict[str, Any]:
        """Pick one dataclass's constructor arguments from the values that argparse has parsed."""
        arguments = {}
        for field in fields:
            value = values.get(field.name, dataclasses.MISSING)
            if value is self._factory_defaults.get(field.name, dataclasses.MISSING):
                continue  # The dataclass calls the factory again, so instances share no default.
            if any(choices_of(member) for member in members_of(field.hint)):
                with suppress(Mismatch):  # A default of another type is left as it was declared.
                    value = convert(value, field.hint, field.name)
            arguments[field.name] = value
        return arguments

    def _parse_file(
        self, path: PathLike, load: Callable[[str], Any], allow_extra_keys: bool
    ) -> tuple[Any, ...]:
        with _naming_file(path):
            values = load(read_text(path))
            arguments = self._convert({} if values is None else values, allow_extra_keys)
        return self._build(arguments)

    def _convert(self, values: Any, allow_extra_keys: bool) -> list[dict[str, Any]]:
        if not hasattr(values, "keys"):
            raise ValueError(f"expected a mapping, as in `name: value`, but found {show(values)}.")
        fields = [fields_of(kind) for kind in self.dataclass_types]
        names = {field.name for class_fields in fields for field in class_fields}
        unknown = sorted(str(key) for key in values.keys() if key not in names)  # noqa: SIM118
        if unknown and not allow_extra_keys:
            raise ValueError(
                f"Some keys are not used by the HfArgumentParser: {unknown[:50]}."
                f"{suggest(unknown, names)}"
            )
        try:
            return [convert_fields(class_fields, values) for class_fields in fields]
        except Mismatch as error:
            raise ValueError(str(error)) from None

    def _build(self, arguments: list[dict[str, Any]]) -> tuple[Any, ...]:
        return tuple(
            kind(**values) for kind, values in zip(self.dataclass_types, arguments, strict=True)
        )

    def _format_safely(self, format: Callable[[], str]) -> str:
        try:
            text = format()
        except AssertionError:  # argparse cannot wrap a usage line with certain brackets.
            self.usage = "%(prog)s [options]"
            text = format()
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        return text.encode(encoding, "backslashreplace").decode(encoding)

    def _get_values(self, action: Action, arg_strings: list[str]) -> Any:
        # "None" is handled here and not in action.type, which scripts expect to be plain `int`.
        field = self._options.get(action)
        if field and len(arg_strings) == 1 and str(arg_strings[0]).lower() in NULLS:
            with suppress(Mismatch):
                if convert(Word(arg_strings[0]), field.hint, field.name) is None:
                    return None
        return super()._get_values(action, arg_strings)

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        # argparse completes -l to -lr even where abbreviations are off.
        matches = super()._get_option_tuples(option_string)
        return [
            match for match in matches if self.allow_abbrev or option_string.startswith(match[1])
        ]


@contextmanager
def _naming_file(path: PathLike) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None
