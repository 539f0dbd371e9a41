"""Values that change-capture tools are known to get wrong."""

BIG = "9" * 200
# Each column's type, a literal, and what a record must hold for it.
CASES = {
    "nan": ("float8", "'NaN'", "NaN"),
    "above": ("float4", "'Infinity'", "Infinity"),
    "below": ("float8", "'-Infinity'", "-Infinity"),
    "close": ("float8", "0.30000000000000004", 0.30000000000000004),
    "no_number": ("numeric", "'NaN'", "NaN"),
    "huge": ("numeric", f"{BIG}.10", f"{BIG}.10"),
    "debt": ("money", "-1234567.5::numeric", "-1234567.50"),
    "exact": ("jsonb", """'{"n": 9007199254740993}'""", '{"n": 9007199254740993}'),
    "json_null": ("jsonb", "'null'", "null"),
    "sql_null": ("jsonb", "NULL", None),
    "not_default": ("text DEFAULT 'Oslo'", "NULL", None),
    "day": ("date", "'2024-02-03'", "2024-02-03"),
    "never": ("date", "'infinity'", "infinity"),
    "always": ("timestamptz", "'-infinity'", "-infinity"),
    "ancient": ("date", "'0200-01-01 BC'", "-0199-01-01"),
    "ancient_noon": ("timestamptz", "'0200-01-01 12:00+00 BC'", "-0199-01-01T12:00:00.000000Z"),
    "distant": ("timestamp", "'12000-01-01 00:00:00.12'", "+12000-01-01T00:00:00.12"),
    "midnight": ("time", "'24:00:00'", "24:00:00"),
    "zoned": ("timestamptz(3)", "'2024-02-29 13:14:15.12+02'", "2024-02-29T11:14:15.120Z"),
    "span": ("interval", "'P1Y2M-3DT4H5M6.78S'", "P1Y2M-3DT4H5M6.78S"),
    "spans": ("interval[]", "'{1 day,1 mon,1 year}'", ["P0Y0M1DT0H0M0S", "P0Y1M0DT0H0M0S", "P1Y0M0DT0H0M0S"]),
    "raw": ("bytea", r"'\x00ff10fb'", "AP8Q+w=="),
    "words": ("text", "'blåbær'", "blåbær"),
    "grid": ("text[]", """'{{x,y},{NULL,"NULL"}}'""", [["x", "y"], [None, "NULL"]]),
    "bounded": ("int[]", "'[5:6]={1,2}'", [1, 2]),
    "boxes": ("box[]", "'{(1,1),(0,0);(3,3),(2,2)}'", ["(1,1),(0,0)", "(3,3),(2,2)"]),
    "no_array": ("int2vector", "'1 2'", "1 2"),
}
SINCE_15 = {"rounded": ("numeric(3,-2)", "12345", "12300"), "tiny": ("numeric(2,6)", "0.0000123", "0.000012")}
