"""The fallback against orjson itself."""

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cni_order.spec import document, stdjson
from cni_order.spec.errors import CniError

SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.text()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)
ODD = [
    *(b"NaN", b"-Infinity", b"1e999", b"1e-999", b"1.5", b"01", b"9" * 5000, b"18446744073709551616", b"9" * 30),
    *(b'"\\ud800"', b'"\\uD83D\\uDE00"', b'"\\\\ud800"', b'"\xff"', b'"\x01"', b'"\\u0000"', b'{"b":1,"b":2}'),
    *(b"[1,]", b"// no\n1", b"'a'", b"[" * 5000 + b"]" * 5000),
    *(b"[" * depth + b"1" + b"]" * depth for depth in (252, 253, 254, 255, 300)),
]


def through(library, action):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(document, "orjson", library)
        try:
            return action()
        except CniError as error:
            return error.code


@given(VALUES, st.booleans())
def test_it_writes_the_same_bytes_and_reads_them_back(value, indent):
    written = through(orjson, lambda: document.encode(value, indent=indent))

    assert through(stdjson, lambda: document.encode(value, indent=indent)) == written
    assert stdjson.loads(written) == value


@pytest.mark.parametrize("text", ODD, ids=lambda text: f"{text[:12]}-{len(text)}")
def test_it_accepts_and_refuses_the_same_configs(text):
    def there_and_back():
        return orjson.loads(document.encode(document.decode(b'{"a":%s}' % text, "it")))

    assert through(stdjson, there_and_back) == through(orjson, there_and_back)


def test_it_names_the_usual_mistakes_and_says_that_it_is_in_use(monkeypatch):
    assert not document.on_fallback()
    monkeypatch.setattr(document, "orjson", stdjson)

    assert document.on_fallback()
    for text, cause in ((b'{\n"a": [1,]}', "line 2.*trailing comma"), (b"{ # no\n}", "comment"), (b"\xff", "UTF-8")):
        with pytest.raises(CniError, match=cause):
            document.decode(text, "it")
    with pytest.raises(CniError, match="not UTF-8"):
        document.encode("\udcff")
