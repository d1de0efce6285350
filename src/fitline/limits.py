"""Upper limits on the size of inputs and computations. docs/performance.md lists them for users."""

MAX_CONFIG_BYTES = 2_000_000
MAX_CONFIG_VALUES = 200_000  # with aliases expanded
MAX_CONFIG_DEPTH = 20
MAX_REGRESSIONS = 5_000

MAX_EXPRESSION_LENGTH = 50_000
MAX_EXPRESSION_DEPTH = 60

MAX_TABLE_COLUMNS = 20_000
MAX_DERIVED_COLUMNS = 1_000
MAX_LINE_BYTES = 4_000_000
MAX_COMPRESSION_RATIO = 200  # Applies after COMPRESSION_CHECK_MIN_BYTES have been decompressed.
COMPRESSION_CHECK_MIN_BYTES = 64_000_000
MAX_WORKBOOK_BYTES = 1_000_000_000  # unzipped
MAX_WEB_PAGE_BYTES = 200_000_000
MAX_STATISTICS_FILE_VALUES = 200_000_000  # Stata and SPSS
MAX_WORKBOOK_CELLS = 20_000_000
MAX_DOWNLOAD_BYTES = 50_000_000_000
MAX_SIMULATED_VALUES = 50_000_000

MAX_COEFFICIENTS = 2_500
MAX_SPLINE_DF = 100
MAX_FOCUS_COUNT = 50  # Applies to `focus` and to `tests`.
MAX_GROUPS = 100_000  # distinct values of `by`
MAX_INSTRUMENTS = 500
MAX_SUMMARY_COLUMNS = 500
MAX_SUMMARY_GROUPS = 20
MAX_SUMMARY_LEVELS = 100  # per column
MAX_LAG = 10_000
MAX_GROUP_ELEMENTS = 50_000_000  # clusters × coefficients, or folds × coefficients²
MAX_OBSERVATIONS = 10**11  # the sum of the frequency weights
MAX_CROSS_VALIDATION_OBSERVATIONS = 50_000_000  # the same sum, if each observation is assigned to a fold
MAX_SCORE_ELEMENTS = 100_000_000  # rows × coefficients, for covariance estimators that store each row's score

MAX_CLOSED_FORM_STEPS = 10**15  # for fixed-step descent, computed by repeated doubling
MAX_ITERATIVE_STEPS = 1_000_000  # for methods that take one step at a time
MAX_ITERATIVE_OPERATIONS = 2 * 10**10  # steps × coefficients²
MAX_LANDSCAPE_RUNS = 100
MAX_LANDSCAPE_STEPS = 5_000_000  # over all runs
