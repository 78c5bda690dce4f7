"""Tells whether a query calls a function that may write, as `SELECT id, settle(id) FROM orders` does.

The text does not show what a stored function does, so every name that is not known here counts. Taking a read for a
write only lifts a deadline or forgoes a retry, whereas the opposite mistake would split or repeat a write.
"""

import re

_KEYWORDS = """
    against all and any array as bernoulli between by case columns cube distinct distinctrow div else escape except
    exists explain filter first from group grouping having ilike in index intersect interval is join key lateral like
    limit match materialized next not offset on only operator or over overlaps partition regexp repeatable rlike rollup
    row rows select sets some system then to union using value values when where window xor zone
"""
_TYPES = "binary bit cast char character collate convert datetime decimal numeric time timestamp varchar varying"
_AGGREGATES = """
    any_value avg bit_and bit_or bit_xor bool_and bool_or corr count covar_pop covar_samp cume_dist dense_rank every
    first_value group_concat lag last_value lead max median min mode nth_value ntile percent_rank percentile_cont
    percentile_disc range_agg rank row_number std stddev stddev_pop stddev_samp sum var_pop var_samp variance
"""
_NUMBERS = """
    abs acos asin atan atan2 cbrt ceil ceiling conv cos cot crc32 degrees exp floor gcd greatest least ln log log10 log2
    mod pi pow power radians rand random round sign sin sqrt tan trunc truncate width_bucket
"""
_TEXT = """
    ascii bit_length btrim char_length character_length chr concat concat_ws convert_from convert_to decode digest elt
    encode field find_in_set format from_base64 hex initcap instr lcase left length levenshtein locate lower lpad ltrim
    md5 mid normalize octet_length ord overlay phraseto_tsquery plainto_tsquery position quote_ident quote_literal
    repeat replace reverse right rpad rtrim setweight sha1 sha2 sha224 sha256 sha384 sha512 similarity soundex
    split_part starts_with strict_word_similarity string_agg string_to_array strpos substr substring substring_index
    to_base64 to_char to_hex to_number to_tsquery to_tsvector translate trim ts_headline ts_rank ts_rank_cd ucase
    unaccent unhex upper websearch_to_tsquery word_similarity
"""
_TIMES = """
    adddate addtime age clock_timestamp convert_tz curdate current_time current_timestamp date date_add date_bin
    date_format date_part date_sub date_trunc datediff day dayname dayofmonth dayofweek dayofyear extract from_unixtime
    hour isfinite justify_interval last_day localtime localtimestamp make_date make_interval make_time make_timestamp
    make_timestamptz makedate microsecond minute month monthname now quarter sec_to_time second statement_timestamp
    str_to_date subdate sysdate time_bucket time_format time_to_sec timediff timestampadd timestampdiff timezone to_date
    to_days to_timestamp transaction_timestamp unix_timestamp utc_date utc_timestamp week weekday weekofyear year
    yearweek
"""
_OTHERS = """
    akeys avals bin_to_uuid cardinality coalesce col_description connection_id current_database current_schema
    current_schemas current_setting currval database daterange defined exist format_type found_rows gen_random_uuid
    generate_series generate_subscripts host hstore if ifnull inet_aton inet_ntoa int4range int8range isempty isnull
    json last_insert_id lower_inf nlevel nullif num_nonnulls num_nulls numrange obj_description row_to_json set_config
    sleep slice subpath to_json to_jsonb to_regclass to_regtype tsrange tstzrange unnest upper_inf user uuid
    uuid_generate_v4 uuid_to_bin uuidv7 version
"""
_SHAPES_AND_VECTORS = """
    binary_quantize box box2d box3d cosine_distance geography geometry geometrytype hamming_distance inner_product
    jaccard_distance l1_distance l2_distance l2_norm l2_normalize mbrcontains mbrintersects mbrwithin point subvector
    vector_dims vector_norm
"""
_READING = frozenset(
    " ".join((_KEYWORDS, _TYPES, _AGGREGATES, _NUMBERS, _TEXT, _TIMES, _OTHERS, _SHAPES_AND_VECTORS)).split()
)
_READING_FAMILIES = re.compile(r"(?:pg_(?!notify|logical_emit)|(?:array|json|jsonb|postgis|regexp|regr|st)_)\w+")
# In any other schema, a function with a built-in name is the application's own.
_BUILT_IN_SCHEMAS = frozenset({"", "pg_catalog", "public", "extensions"})
# After these, a name with parentheses is a type, an alias or a common table expression.
_NAMING = frozenset({"::", "as", "with", "recursive", "ordinality"})

# A parenthesis, the name before it, and its schema or the word before it, all read backwards. A pattern that starts
# with a fixed character is searched for many times faster than one that starts with any word.
_NAME = r'"[^"]*+"|`[^`]*+`|[\w$]++'
_CALL_BACKWARDS = re.compile(rf"\((?=\s*+({_NAME})\s*+(?:\.\s*+({_NAME})|(::|\w*+)))")


def may_call_a_writing_function(sql: str) -> bool:
    """It takes comments and quoted text for code."""
    for backwards in set(_CALL_BACKWARDS.findall(sql[::-1])):
        name, schema, before = (word[::-1].strip('"`').lower() for word in backwards)
        is_built_in = schema in _BUILT_IN_SCHEMAS and (name in _READING or _READING_FAMILIES.fullmatch(name))
        if not (is_built_in or before in _NAMING):
            return True
    return False
