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
EVERY_BYTE = [bytes(range(256)), "a  é\u212a\u00a0-]^\\\t\v1".encode()]
SETS = [
    *(
        r"[!\"#$%&()\*\+,-\./:;<=>?@\[\\\]^_`{|}~\']",
        r"\s+",
        r"\d",
        r"[\w-]+",
        "[[:alpha:][:space:]]",
        "[a^]",
    ),
    *(
        "[^a]",
        r"[\W]",
        r"[\pL]",
        "[[:^alpha:]]",
        r"[a-\xff]",
        "[é]",
        "[]a]",
        "[a]*",
        "[a][b]",
        "[[:a]",
        "[z-a]",
        "[A-[:alpha:]]",
    ),
]

CASES = [
    *(case("RegexFullMatch", TEXTS, pattern) for pattern in PATTERNS),
    *(case("StaticRegexFullMatch", TEXTS, pattern=pattern) for pattern in PATTERNS),
    *(case("RegexReplace", TEXTS, *pair, replace_global=flag) for pair in REWRITES for flag in (True, False)),
    case(
        "RegexReplace", [b"\xe0\x80\x80", b"\xf0\x80\x80\x80", b"\xf4\x90\x80\x80", b"\xed\xa0\x80"], "", "-"
    ),
    *(case("StaticRegexReplace", TEXTS, pattern=pattern, rewrite=rewrite) for pattern, rewrite in REWRITES),
    *(case("RegexReplace", EVERY_BYTE, pattern, rewrite) for pattern in SETS for rewrite in ("", " ", "\\")),
]
test_matches_tensorflow = against_tensorflow(CASES)


def test_replacements_are_bounded(monkeypatch):
    monkeypatch.setattr(string_arrays, "MAX_OUTPUT_BYTES", 1000)
    assert (
        code_of(lambda: run(case("RegexReplace", "a" * 100, "", "b" * 100))) is StatusCode.RESOURCE_EXHAUSTED
    )
