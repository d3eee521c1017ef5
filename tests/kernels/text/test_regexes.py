from grpc import StatusCode

from fnmesh_worker.kernels.text import string_arrays
from tests.kernels.oracle import against_tensorflow, case
from tests.kernels.text.strings_support import code_of, run

TEXTS = ["baac é", b"\xffb\xc3", "", "Hi, you!\nBye.", "aaa"]
PATTERNS = ["a*", ".*", "(?s).*", r"\pL+ \p{Latin}", "(?i)B.*", "(", r"(a)\1"]
REWRITES = [
    ("[[:punct:]]", ""),
    ("a*", "x"),
    ("", "-"),
    ("(b)|c", r"[\1\0\\]"),
    (r"\b", "|"),
    ("^.", "x"),
    ("$", "x"),
    (r"[^\x00-\x7f]", "?"),
    ("b", r"\2"),
    ("b", r"x\qy"),
    ("b", "x\\"),
    ("(", "x"),
]

CASES = [
    *(case("RegexFullMatch", TEXTS, pattern) for pattern in PATTERNS),
    *(case("StaticRegexFullMatch", TEXTS, pattern=pattern) for pattern in PATTERNS),
    *(case("RegexReplace", TEXTS, *pair, replace_global=flag) for pair in REWRITES for flag in (True, False)),
    case(
        "RegexReplace", [b"\xe0\x80\x80", b"\xf0\x80\x80\x80", b"\xf4\x90\x80\x80", b"\xed\xa0\x80"], "", "-"
    ),
    *(case("StaticRegexReplace", TEXTS, pattern=pattern, rewrite=rewrite) for pattern, rewrite in REWRITES),
]
test_matches_tensorflow = against_tensorflow(CASES)


def test_replacements_are_bounded(monkeypatch):
    monkeypatch.setattr(string_arrays, "MAX_OUTPUT_BYTES", 1000)
    assert (
        code_of(lambda: run(case("RegexReplace", "a" * 100, "", "b" * 100))) is StatusCode.RESOURCE_EXHAUSTED
    )
