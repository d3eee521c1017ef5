"""The texts on which the tokenizers are compared with tensorflow-text."""

import gettext
import random
from pathlib import Path

CATALOGS = Path(__file__).resolve().parents[3] / "build/text-corpus/django"

SENTENCES = [
    text.encode()
    for text in [
        "The rain in Spain isn't mainly on the plain, is it?",
        "",
        "  two  spaces,\ta tab\nand a line end\r\n",
        " ",
        "unbelievable ##able ## # a#b ##",
        "new york is not new, and york's old.",
        "Cr\u00e8me br\u00fbl\u00e9e, e\u0301 a\u0323\u0307 a\u0307\u0323 "
        "\u212b \u1e9b\u0323 STRA\u1e9eE \u0130",
        "\u041c\u0438\u0440 \u03a3\u039f\u03a6\u039f\u03a3 \u1fb3 "
        "\u0633\u0644\u0627\u0645 \u0958\u093f \u0e19\u0e49\u0e33",
        "\u4f60\u597d\uff0c\u4e16\u754c\u3002\u30ab\u3099\uff76\uff9e \ud55c\uae00 \u1112\u1161\u11ab",
        "wide\u3000space\u00a0here\u2028and soft\u00adhyphen \u200b\ufeff\u2581x",
        "\ufb01ne \u00bd \u2460 \ufdfa \U0001d400 \U00010d50 \U0001e030 $5+3^2",
        "\U0001f469\u200d\U0001f4bb ok\U0001f44d\U0001f3fd \u2764\ufe0f \U0001f1eb\U0001f1f7",
        "a" * 30 + " the " + "ab" * 60 + "!",
        "before\0after \x01\x7f",
    ]
] + [b"bad \xff byte", b"cut\xe4\xbd short \xf0\x9f\x98", b"\xc0\xaf \xed\xa0\x80,\x80a e\xcc\xff\xcc\x81"]


def real_lines(per_language):
    """Returns messages from each of the hundred languages into which Django is translated."""
    by_language = {}
    for path in sorted(CATALOGS.rglob("django.mo")):
        with path.open("rb") as file:
            messages = gettext.GNUTranslations(file)._catalog
        by_language.setdefault(path.parts[-3], set()).update(text for key, text in messages.items() if key)
    rng = random.Random(0)
    long_ones = (sorted(text for text in texts if len(text) > 20) for texts in by_language.values())
    lines = [text for texts in long_ones for text in rng.sample(texts, min(per_language, len(texts)))]
    assert lines, "run `make build/text-corpus/ready`"
    return [line.encode() for line in lines]


def damaged(lines, count):
    """Returns lines with emoji, odd characters or random bytes put in anywhere, even within a character."""
    rng = random.Random(1)
    odd = b" ".join(SENTENCES).decode(errors="ignore")
    inserts = [
        lambda: chr(rng.randrange(0x1F300, 0x1FAF9)).encode(),
        lambda: "".join(rng.choices(odd, k=3)).encode(),
        lambda: rng.randbytes(rng.randint(1, 3)),
    ]
    found = []
    for line in rng.choices(lines, k=count):
        for _ in range(rng.randint(1, 4)):
            at = rng.randint(0, len(line))
            line = line[:at] + rng.choice(inserts)() + line[at:]
        found.append(line)
    return found


def corpus():
    lines = real_lines(per_language=32)
    return SENTENCES + lines + damaged(lines, 1000)


def every_character():
    """Returns the characters of the planes that are in use, and spaces, 256 to a line."""
    points = [*range(0xD800), *range(0xE000, 0x20000), *range(0x2F800, 0x2FB00), *range(0xE0000, 0xE1100)]
    return [" ".join(map(chr, points[at : at + 256])).encode() for at in range(0, len(points), 256)]


def clusters(count):
    """Returns random strings of the characters that normalization composes, decomposes and sorts."""
    rng = random.Random(2)
    pool = (
        "aeoAs \u00e9\u00c5\u00f6\u1ea1\u1ec7\u212b\u2126\u1e9b\u01c4\ufb01\u00bd\u00a8\u037a\u03b1"
        "\u1f80\u03c3"
        "\u0300\u0301\u0302\u0307\u0308\u0323\u0327\u0334\u0338\u0340\u0344\u0345\u034f\u05b0\ufb2a\u00ad<="
        "\u0915\u093c\u0958\u09c7\u09be\u09cb\u0dd9\u0dcf\u0dca\u0e33\u0e48\u0f71\u0f72\u0f73\u0cc6\u0cc2\u0cd5"
        "\u1100\u1161\u11a8\uac00\uac01\u3131\u314f\u3133\u30ab\u3099\uff76\uff9e\u309b\U0001d15e\U0001d165"
    )
    choices = [*(character.encode() for character in pool), b"\xff"]
    return [b"".join(rng.choices(choices, k=rng.randint(1, 6))) for _ in range(count)]
