from threadpoolctl import threadpool_info, threadpool_limits

from cellchoir.stats.threads import limit_blas_threads


def count_blas_threads():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_a_decorated_function_has_one_blas_thread_and_restores_the_limit():
    count_limited_threads = limit_blas_threads()(count_blas_threads)
    count_limited_threads()  # Loads SciPy's BLAS.
    with threadpool_limits(2, user_api="blas"):
        expected = count_blas_threads()
        assert count_limited_threads() == {1}
        assert count_blas_threads() == expected
