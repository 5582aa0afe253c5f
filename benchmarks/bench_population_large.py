"""The memory of `cellchoir programs` on a cohort of 2.9 billion samples x cell types x genes. Its file takes 7 GB."""

from benchmarks.bench_population import (
    PROGRAMS,
    compute_planted_r_squared,
    describe_memory,
    get_cohort,
    run_measurement,
    time_command,
)

LARGE_COHORT = (2000, 40, 36_000)


def measure_large_cohort():
    cohort = get_cohort(LARGE_COHORT)
    seconds, memory = time_command(PROGRAMS, cohort)
    r_squared = compute_planted_r_squared(cohort)
    print(f"programs, {LARGE_COHORT}: {seconds:.1f} s, {describe_memory(memory, 6)}, planted R squared {r_squared:.3f}")


def run():
    run_measurement(measure_large_cohort)
