"""Tells whether a query calls a function that may write, as `SELECT id, settle(id) FROM orders` does.

The text does not show what a stored function does, so every name that is not known here counts. Taking a read for a
write only lifts a deadline or forgoes a retry, whereas the opposite mistake would split or repeat a write.
"""

import re

_KEYWORDS = """
    against all and any array as between by case cube distinct div else except exists explain filter from group grouping
    having ilike in index intersect interval is join key lateral like limit match materialized not offset on only or
    over overlaps partition rollup row rows select sets some then union using value values when where window xor zone
"""
_TYPES = "binary bit cast char character collate convert datetime decimal numeric time timestamp varchar varying"
_AGGREGATES = """
    avg bit_and bit_or bit_xor bool_and bool_or corr count covar_pop covar_samp cume_dist dense_rank every first_value
    group_concat lag last_value lead max min mode nth_value ntile percent_rank percentile_cont percentile_disc rank
    row_number stddev stddev_pop stddev_samp sum var_pop var_samp variance
"""
_NUMBERS = """
    abs acos asin atan atan2 ceil ceiling cos cot degrees exp floor greatest least ln log log10 mod pi pow power radians
    rand random round sign sin sqrt tan trunc truncate width_bucket
"""
_TEXT = """
    ascii btrim char_length chr concat concat_ws decode encode field find_in_set format hex initcap instr left length
    locate lower lpad ltrim md5 octet_length ord overlay position repeat replace reverse right rpad rtrim sha1 sha2
    sha256 similarity split_part starts_with strict_word_similarity string_agg string_to_array strpos substr substring
    substring_index to_char to_number translate trim unaccent unhex upper word_similarity
    phraseto_tsquery plainto_tsquery setweight to_tsquery to_tsvector ts_headline ts_rank ts_rank_cd
    websearch_to_tsquery
"""
_TIMES = """
    age clock_timestamp convert_tz curdate current_time current_timestamp date date_add date_bin date_format date_part
    date_sub date_trunc datediff day dayofweek extract from_unixtime hour make_date make_interval minute month now
    quarter second statement_timestamp time_to_sec timestampdiff timezone to_date to_timestamp unix_timestamp
    utc_timestamp week weekday year yearweek
"""
_OTHERS = """
    akeys avals cardinality coalesce connection_id current_database current_schema current_schemas current_setting
    currval database daterange format_type gen_random_uuid generate_series generate_subscripts if ifnull isempty isnull
    last_insert_id nullif row_to_json set_config sleep to_json to_jsonb to_regclass to_regtype tsrange tstzrange unnest
    user uuid version
"""
_READING = frozenset(" ".join((_KEYWORDS, _TYPES, _AGGREGATES, _NUMBERS, _TEXT, _TIMES, _OTHERS)).split())
_READING_FAMILIES = re.compile(r"(?:pg_(?!notify|logical_emit)|(?:array|json|jsonb|postgis|regexp|regr|st)_)\w+")
# After these, a name with parentheses is a type, an alias or a common table expression.
_NAMING = frozenset({"::", "as", "with", "recursive"})

# A parenthesis, the name before it and the word before that, all read backwards. A pattern that starts with a fixed
# character is searched for many times faster than one that starts with any word.
_CALL_BACKWARDS = re.compile(r"""\(\s*+["`]?(\w++)["`]?(?=\s*+(::|\w*+))""")


def may_call_a_writing_function(sql: str) -> bool:
    for backwards in set(_CALL_BACKWARDS.findall(sql[::-1])):
        name, before = (word[::-1].lower() for word in backwards)
        if not (name in _READING or before in _NAMING or _READING_FAMILIES.fullmatch(name)):
            return True
    return False
