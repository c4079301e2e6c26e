"""Splits an .args file into words, and reports a likely typo as an error with its line number."""

import re

_WORD = re.compile(
    r"""
      (?P<skip> ^[ \t]*\#.* | \#(?=\s|$).* | \\(?=[ \t]*$) )  # a comment, or a continued line
    | (?P<flag> -[\w-]+= )? (?P<quote> ["'] )
      (?P<quoted> (?:\\.|(?!(?P=quote))[^\\\n])*  # Escapes come first,
                | (?:\\.|[^\\])*? \\?? )          # and then a path that ends in a backslash.
      (?P=quote) (?= \s | $ | \\[ \t]*$ )
    | \S+
    """,
    re.VERBOSE | re.MULTILINE,
)
_OPENS_A_QUOTE = re.compile(r"""(-[\w-]+=)?["'“”‘’]""")  # noqa: RUF001
_LONG_DASH = re.compile(r"-?[\u2010-\u2015\u2212\uff0d]+-?(?P<letter>[A-Za-z]|$)")
_NUMBER_OR_COLOUR = re.compile(r"#(\d+|(?=.*\d)[\da-f]{3,8}|[a-f]{6}|([a-f])\2\2)", re.IGNORECASE)
_FLAG = re.compile(r"--?[A-Za-z_][\w-]*")
_LINE_END = re.compile(r"[ \t]*\n(?P<indent>\s|-|#|$)?")


def split_arguments(text: str) -> list[str]:
    """Split at whitespace. Quotes count only around a whole value, so `it's` is left as it is.

    Backslashes in a path are kept too.
    """
    words: list[str] = []
    for match in _WORD.finditer(text):
        if match["skip"]:
            continue
        try:
            words.append(
                _read_quoted(match) if match["quote"] else _read_unquoted(match, words[-1:])
            )
        except ValueError as error:
            line = text.count("\n", 0, match.start()) + 1
            raise ValueError(f"line {line}: {match[0].split()[0][:60]} {error}") from None
    return words


def _read_quoted(match: re.Match[str]) -> str:
    """Return a quoted value without its quotes, or raise if a closing quote seems to be missing."""
    quote, value = match["quote"], match["quoted"]
    # A quote that is left open runs on to the end of some later value.
    reopens = re.search(rf"\s{_FLAG.pattern}(=|\s+){quote}", value + quote)
    has_lines_of_flags = re.search(r"\n--\w", value) and not value.lstrip().startswith("-")
    if reopens or has_lines_of_flags:
        raise ValueError(
            "opens a quote that is not closed before the next flag. Close it. Inside a value, "
            f"write a quote as \\{quote}, and indent a line that begins with --."
        )
    if _has_a_lone_quote(value, quote):
        raise ValueError(
            "opens a quote, but the quotes in this value do not pair up. Close it before the next "
            f"value. Inside a value, write a quote as \\{quote}."
        )
    return (match["flag"] or "") + value.replace(f"\\{quote}", quote)


def _has_a_lone_quote(value: str, quote: str) -> bool:
    """Whether a quote inside a value opens more than is closed. An apostrophe opens nothing."""
    bare = re.sub(r"\\.", "_", value)
    opening = len(re.findall(rf"(?<=\s){quote}(?![\s,:}}\]])|(?<=\s){quote}$", bare))
    inner = len(re.findall(r"(?<!\w)'|'(?!\w)" if quote == "'" else quote, bare))
    return inner % 2 == 1 or 2 * opening > inner


def _read_unquoted(match: re.Match[str], before: list[str]) -> str:
    """Return an unquoted word, or raise if it looks like a typo. `before` has the previous word."""
    word = match[0]
    if _OPENS_A_QUOTE.match(word):
        raise ValueError(
            "opens a quote that is curly or is never closed. Put the value between two straight "
            "quotes."
        )
    if word.endswith('"') and word.count('"') % 2:
        raise ValueError("closes a quote that was not opened. Put the whole value in quotes.")
    follows_a_flag = any(map(_FLAG.fullmatch, before))
    if (dash := _LONG_DASH.match(word)) and (dash["letter"] or not follows_a_flag):
        raise ValueError("begins with a long dash. Type a flag with --, or put a value in quotes.")
    may_be_a_value = follows_a_flag or any(previous[:1] == "#" for previous in before)
    if word[0] == "#" and not (may_be_a_value and _NUMBER_OR_COLOUR.fullmatch(word)):
        raise ValueError(
            "may be a comment or a value. Put a space after the #, or put the value in quotes."
        )
    # A backslash that ends a Windows path, as in C:\ or runs\new\, continues no line.
    is_continued = re.fullmatch(r"[^\\]*[^\\:]\\", word) and _LINE_END.match(
        match.string, match.end()
    )
    if is_continued and is_continued["indent"] is None:
        raise ValueError(
            "runs on into the next line. Put a space before the backslash, or join the two lines."
        )
    return word[:-1] if is_continued else word
