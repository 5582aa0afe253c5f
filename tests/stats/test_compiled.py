from cellchoir.stats.compiled import compile_kernel


def test_a_loop_with_nowhere_to_be_cached_still_compiles():
    names = {}
    exec("def twice(x): return 2 * x", names)  # Code without a file has no place for a cache.
    twice = compile_kernel()(names["twice"])
    assert twice(21) == 42
    assert twice.signatures
