"""Detect regional aggregates (World, regions, income groups) in a column of countries.

Their values are often means and not sums, so only their names identify them.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection
from functools import lru_cache
from statistics import median

import numpy as np

from fitline.config.formula.syntax import Node, parse_expression
from fitline.data.store import Block, is_missing_value
from fitline.data.table import Column, Table
from fitline.errors import AmbiguousDataError, format_list, quote_value
from fitline.parallel import map_in_order

# Groups that overlap any list of countries.
_GROUP_PATTERN = re.compile(
    r"(?!other (?!small)|rest of |all other )"
    r"(.*\b(world|income|countries|economies|regions|small( island developing)? states|demographic dividend|oecd|opec"
    r"|ida|ibrd|euro ?(area|zone)|(european|african) union|european (economic area|free trade)|fragile|asean|brics)\b.*"
    r"|total|(eu|ea|eea|g) ?\d\d?m?( \d{4})?|efta|oavg|oecde"
    r"|owid (wrl|afr|asi|eur|nam|sam|oce|eu27|hic|lic|lmc|umc)"
    # The World Bank's codes.
    r"|afe|afw|arb|ceb|css|eap|ear|eas|eca|ecs|emu|euu|fcs|hic|hpc|ibd|ibt|ida|idb|idx|inx|lac|lcn|ldc|lic|lmc|lmy|lte"
    r"|mea|mic|mna|nac|oed|oss|pre|pss|pst|sas|ssa|ssf|sst|tea|tec|tla|tmn|tsa|tss|umc|wld"
    r"|1w|not classified)"
)
# A region may instead represent the countries that are not listed, as Europe does next to USA and Japan.
_AREA_WORDS = r"africa|americas?|asia|europe|oceania|pacific|caribbean|middle east|mediterranean|baltics|eurasia"
_MODIFIER_WORDS = (
    r"(north|south)? ?(east|west)?(ern)?|central|middle|latin|sub saharan|and|the|of|region|total|emerging|developing"
    r"|afghanistan|pakistan"  # which the World Bank names in its Middle East
)
_REGION_PATTERN = re.compile(
    rf"(?!america$)(({_MODIFIER_WORDS}) )*({_AREA_WORDS})( ({_AREA_WORDS}|{_MODIFIER_WORDS}))*"
    r"|(african|european) region|australia (and )?new zealand|melanesia|polynesia|global|eu|ea|eea|cis"
    # World Bank codes, which are ambiguous.
    r"|1a|[47]e|8s|b8|f1|s[1-4]|t[2-7]|v[1-4]|x[c-jl-qtuy]|z[47f-jqt]|oe"
)
_WORLD_PATTERN = re.compile(r"(?i)\b(world|wld|owid_wrl|total)\b")
_QUALIFIER_PATTERN = re.compile(r" *(\(|\b(excl|except|without)).*")
_MIN_COUNTRIES = 2
# Fewer countries next to regions are probably a short list of markets or origins.
_MIN_COUNTRIES_WITHOUT_GROUP = 5
_MIN_RECOGNIZED_FRACTION = 2 / 3  # Of the levels. Half of the US state codes are also country codes.
# Rows of the most frequent level over the median. A survey's birthplaces are less balanced than a panel.
_MAX_IMBALANCE_RATIO = 5
_MAX_NAME_LENGTH = 120
_MAX_EXAMPLES = 3  # Named in the message, before the filter that lists them all.
_COUNTRY_NAMES = """
afghanistan albania algeria american_samoa andorra angola anguilla antigua_and_barbuda argentina armenia aruba
australia austria azerbaijan bahamas bahrain bangladesh barbados belarus belgium belize benin bermuda bhutan bolivia
bosnia_and_herzegovina botswana brazil britain brunei bulgaria burkina_faso burundi cabo_verde cambodia cameroon
canada cape_verde cayman_islands central_african_rep chad chile china colombia comoros congo cook_islands costa_rica
cote_d_ivoire croatia cuba curacao cyprus czech_republic czechia democratic_republic_of_congo denmark djibouti
dominica dominican_republic east_timor ecuador egypt el_salvador equatorial_guinea eritrea estonia eswatini ethiopia
falkland_islands faroe_islands fiji finland france french_guiana french_polynesia gabon gambia georgia germany ghana
gibraltar greece greenland grenada guadeloupe guam guatemala guernsey guinea guinea_bissau guyana haiti honduras
hong_kong hungary iceland india indonesia iran iraq ireland isle_of_man israel italy jamaica japan jersey jordan
kazakhstan kenya kiribati korea kosovo kuwait kyrgyz_republic kyrgyzstan laos latvia lebanon lesotho liberia libya
liechtenstein lithuania luxembourg macau madagascar malawi malaysia maldives mali malta marshall_islands martinique
mauritania mauritius mayotte mexico micronesia moldova monaco mongolia montenegro montserrat morocco mozambique
myanmar namibia nauru nepal netherlands new_caledonia new_zealand nicaragua niger nigeria niue north_korea
north_macedonia norway oman pakistan palau palestine panama papua_new_guinea paraguay peru philippines poland portugal
puerto_rico qatar republic_of_korea reunion romania russia russian_federation rwanda saint_kitts_and_nevis saint_lucia
saint_vincent samoa san_marino sao_tome_and_principe saudi_arabia senegal serbia seychelles sierra_leone singapore
slovak_republic slovakia slovenia solomon_islands somalia south_africa south_korea south_sudan spain sri_lanka sudan
suriname sweden switzerland syria taiwan tajikistan tanzania thailand timor_leste togo tonga trinidad_and_tobago
tunisia turkey turkiye turkmenistan turks_and_caicos_is tuvalu uganda ukraine united_arab_emirates united_kingdom
united_states united_states_of_america uruguay uzbekistan vanuatu vatican_city venezuela viet_nam vietnam
virgin_islands western_sahara yemen zambia zimbabwe
"""
_COUNTRY_CODES = """
AD AE AF AG AI AL AM AO AQ AR AS AT AU AW AX AZ BA BB BD BE BF BG BH BI BJ BL BM BN BO BQ BR BS BT BV BW BY BZ CA CC
CD CF CG CH CI CK CL CM CN CO CR CU CV CW CX CY CZ DE DJ DK DM DO DZ EC EE EG EH EL ER ES ET FI FJ FK FM FO FR GA GB
GD GE GF GG GH GI GL GM GN GP GQ GR GS GT GU GW GY HK HM HN HR HT HU ID IE IL IM IN IO IQ IR IS IT JE JM JO JP KE KG
KH KI KM KN KP KR KW KY KZ LA LB LC LI LK LR LS LT LU LV LY MA MC MD ME MF MG MH MK ML MM MN MO MP MQ MR MS MT MU MV
MW MX MY MZ NA NC NE NF NG NI NL NO NP NR NU NZ OM PA PE PF PG PH PK PL PM PN PR PS PT PW PY QA RE RO RS RU RW SA SB
SC SD SE SG SH SI SJ SK SL SM SN SO SR SS ST SV SX SY SZ TC TD TF TG TH TJ TK TL TM TN TO TR TT TV TW TZ UA UG UK UM
US UY UZ VA VC VE VG VI VN VU WF WS XK YE YT ZA ZM ZW
ABW AFG AGO ALB AND ARE ARG ARM ASM ATG AUS AUT AZE BDI BEL BEN BFA BGD BGR BHR BHS BIH BLR BLZ BMU BOL BRA BRB BRN
BTN BWA CAF CAN CHE CHL CHN CIV CMR COD COG COL COM CPV CRI CUB CUW CYM CYP CZE DEU DJI DMA DNK DOM DZA ECU EGY ERI
ESP EST ETH FIN FJI FRA FRO FSM GAB GBR GEO GHA GIB GIN GMB GNB GNQ GRC GRD GRL GTM GUM GUY HKG HND HRV HTI HUN IDN
IMN IND IRL IRN IRQ ISL ISR ITA JAM JOR JPN KAZ KEN KGZ KHM KIR KNA KOR KWT LAO LBN LBR LBY LCA LIE LKA LSO LTU LUX
LVA MAC MAR MCO MDA MDG MDV MEX MHL MKD MLI MLT MMR MNE MNG MOZ MRT MUS MWI MYS NAM NCL NER NGA NIC NLD NOR NPL NRU
NZL OMN PAK PAN PER PHL PLW PNG POL PRI PRK PRT PRY PSE PYF QAT ROU RUS RWA SAU SDN SEN SGP SLB SLE SLV SMR SOM SRB
SSD STP SUR SVK SVN SWE SWZ SYC SYR TCD TGO THA TJK TKM TLS TON TTO TUN TUR TUV TWN TZA UGA UKR URY USA UZB VCT VEN
VNM VUT WSM YEM ZAF ZMB ZWE
"""
COUNTRIES = frozenset(word.replace("_", " ") for word in (_COUNTRY_NAMES + _COUNTRY_CODES).lower().split())


@lru_cache(maxsize=4096)
def _classify_place_name(level: str) -> str | None:
    """Return "country", "group" (such as OECD) or "region" (such as Europe) for `level`, or None if unrecognized."""
    if len(level) > _MAX_NAME_LENGTH:
        return None
    normalized = unicodedata.normalize("NFKD", level.replace("&", " and ")).lower()
    normalized = _QUALIFIER_PATTERN.sub(
        "", re.sub(r"[\u0300-\u036f]|^\w+:", "", normalized)
    )  # Eurostat writes DE:Germany
    words, first_part = (" ".join(re.findall(r"[^\W_]+", text)) for text in (normalized, normalized.partition(",")[0]))
    if first_part in COUNTRIES:
        return "country"
    if _GROUP_PATTERN.fullmatch(words):
        return "group"
    return "region" if _REGION_PATTERN.fullmatch(words) else None


def find_regional_aggregates(levels: Collection[str]) -> list[str]:
    """Return the sorted groups and regions among `levels`, or [] unless the levels form a list of countries."""
    category_counts: Counter[str | None] = Counter()
    for level in levels:
        category_counts[_classify_place_name(level)] += 1
        if category_counts[None] > (1 - _MIN_RECOGNIZED_FRACTION) * len(levels):
            return []
    if category_counts["country"] < (
        _MIN_COUNTRIES if category_counts["group"] else max(_MIN_COUNTRIES_WITHOUT_GROUP, category_counts["region"])
    ):
        return []
    return sorted(level for level in levels if _classify_place_name(level) in ("group", "region"))


def may_be_country_column(sample_values: Collection[object]) -> bool:
    """Return whether more than half of `sample_values` are names of countries, groups or regions."""
    return (
        sum(isinstance(value, str) and _classify_place_name(value) is not None for value in sample_values)
        > len(sample_values) / 2
    )


def check_regional_aggregates(
    table: Table, get_used_rows: Callable[[Block], np.ndarray], model_filter: Node | None = None
) -> None:
    """Raise AmbiguousDataError if the rows that `get_used_rows` selects mix countries with regional aggregates.

    For most tables, the column levels rule this out without reading any row.
    """
    columns = _find_mixed_columns(table)
    if not columns:
        return

    def count_levels(block: Block) -> list[Counter[str]]:
        batch = table.load_block(block, columns)
        used_rows = get_used_rows(block)
        return [
            Counter(dict(batch[candidate.key][used_rows].drop_nulls().alias("level").value_counts().rows()))
            for candidate in columns
        ]

    # An aggregate that a filter names and keeps is intentional.
    filters = filter(None, [model_filter, parse_expression(table.settings.filter) if table.settings.filter else None])
    filter_literals = {node.value for tree in filters for node in tree.walk() if node.kind == "text"}
    counts_by_column = zip(*map_in_order("looking for regions", count_levels, table.blocks), strict=True)
    aggregate_row_counts = {}
    for column, block_counts in zip(columns, counts_by_column, strict=True):
        counts = sum(block_counts, Counter[str]())
        aggregates = find_regional_aggregates(counts)
        if aggregates and filter_literals.issuperset(aggregates):
            return
        if any(map(_WORLD_PATTERN.search, aggregates)) or (
            aggregates and max(counts.values()) <= _MAX_IMBALANCE_RATIO * median(counts.values())
        ):
            aggregate_row_counts[column.key] = sum(counts[aggregate] for aggregate in aggregates)
    if ambiguous_columns := [column for column in columns if column.key in aggregate_row_counts]:
        # Prefer the usable column whose filter removes the most rows, and then names over codes.
        reported_column = max(
            ambiguous_columns,
            key=lambda candidate: (
                not candidate.problem,
                aggregate_row_counts[candidate.key],
                len("".join(candidate.levels or [])),
            ),
        )
        raise _make_ambiguity_error(table, reported_column)


def check_regional_aggregates_before_grouping(table: Table, keys: list[Column]) -> None:
    """Raise AmbiguousDataError if grouping by `keys` would hide regional aggregates in a summary.

    If their column is a key, each keeps its own row, and the check is left to the fit.
    """

    def get_grouped_rows(block: Block) -> np.ndarray:
        batch = table.load_block(block, keys)
        return np.flatnonzero(~np.any([is_missing_value(batch[key.key]) for key in keys], axis=0))

    if not any(column in keys for column in _find_mixed_columns(table)):
        check_regional_aggregates(table, get_grouped_rows)


def _find_mixed_columns(table: Table) -> list[Column]:
    """Return the text columns whose levels mix countries with aggregates, or [] if `keep_blocs` is set."""
    if table.settings.keep_blocs:
        return []
    return [
        column for column in table.columns if column.dtype == "text" and find_regional_aggregates(column.levels or [])
    ]


def _make_ambiguity_error(table: Table, column: Column) -> AmbiguousDataError:
    """Return an error that suggests either a filter that excludes the aggregates in `column`, or `keep_blocs`."""
    aggregates = find_regional_aggregates(column.levels or [])
    name = column.name if re.fullmatch(r"[^\W\d]\w*", column.name) else f"`{column.name}`"
    condition = f"{name} not in [{', '.join(f'"{aggregate}"' for aggregate in aggregates)}]"
    if table.settings.filter:
        condition = f"({table.settings.filter}) and {condition}"
    exclude_setting = f"filter: '{condition.replace("'", "''")}'"
    keep_setting = "keep_blocs: true"
    delimiter = "``" if "`" in exclude_setting else "`"
    # `aggregate` clears the filter setting.
    has_hidden_filter = not table.settings.filter and any(stage.name == "filter" for stage in table.stages)
    examples = sorted(aggregates, key=lambda aggregate: not _WORLD_PATTERN.match(aggregate))
    return AmbiguousDataError(
        f"{column.source_file or table.blocks[0].first_file}: column {quote_value(column.name)} "
        f"has {format_list(examples, _MAX_EXAMPLES)} among its countries, so some would count twice. "
        f"Under its dataset, set {delimiter}{exclude_setting}{delimiter}"
        f"{', joined to its present filter,' if has_hidden_filter else ''} "
        f"to leave them out, or `{keep_setting}` to fit them.",
        exclude_setting,
        keep_setting,
    )
