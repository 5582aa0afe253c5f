import pandas as pd
import pytest

import cellchoir as cc


def test_the_stepwise_api_saves_and_reports_what_find_programs_does(planted_profiles, planted_model, tmp_path):
    fitted = cc.fit_programs(cc.build_views(planted_profiles))
    stepwise = cc.analyze_programs(fitted, planted_profiles, covariate=["condition", "age"])
    assert not fitted.analyses
    assert stepwise.findings() == planted_model.findings()
    for name, model in {"stepwise": stepwise, "whole": planted_model}.items():
        model.save(tmp_path / name)
        cc.write_report(model, tmp_path / name / "report.html")
    assert (tmp_path / "stepwise" / "associations.tsv").exists()
    for path in (tmp_path / "whole").glob("*.tsv"):
        pd.testing.assert_frame_equal(pd.read_table(tmp_path / "stepwise" / path.name), pd.read_table(path))
    pages = [(tmp_path / name / "report.html").read_text(encoding="utf-8") for name in ("stepwise", "whole")]
    assert len({page.partition("<summary>Settings")[0] for page in pages}) == 1


def test_a_model_of_plain_tables_is_analyzed_with_metadata():
    simulated = cc.simulate.simulate_views(n_factors=1)
    metadata = pd.DataFrame({"dose": simulated.scores.iloc[:, 0]})
    model = cc.analyze_programs(cc.fit_programs(simulated.views), covariate="dose", metadata=metadata)
    assert model.analyses["associations"]["p_adjusted"].min() < 1e-6


@pytest.mark.parametrize("option", ["differential", "tucker"])
def test_an_analysis_of_counts_needs_the_profiles(planted_model, option):
    with pytest.raises(cc.InputError, match="profiles"):
        cc.analyze_programs(planted_model, covariate="condition", **{option: True})
