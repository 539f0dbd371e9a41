"""Hidden columns as each release stored them."""

import pytest
from pydantic import TypeAdapter

from walferry.records.table import HiddenAs, HiddenBy
from walferry.state.table_definition import HiddenColumn

STORED = TypeAdapter(dict[int, HiddenColumn])


@pytest.mark.parametrize(
    ("suffix", "by"),
    [
        ("", HiddenBy.SETTING),
        (" (dropped or masked by a step)", HiddenBy.STEP),
        (" (left out by a keep step)", HiddenBy.KEEP),
    ],
)
def test_the_text_of_release_0_2_0_is_read_and_then_stored_with_its_kind(suffix, by):
    read = STORED.validate_json(f'{{"3": "public.users.ssn{suffix}"}}')
    assert read == {3: HiddenColumn(hidden_as=HiddenAs("public.users", "ssn", by), names={"ssn"})}
    assert STORED.validate_json(STORED.dump_json(read)) == read
