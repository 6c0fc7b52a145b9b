from core.export.card_report import evaluation_section
from core.spec.report import HeldOutLoss, Report, SourceFigures


def test_the_card_has_the_figures_of_each_source():
    loss = HeldOutLoss(rows=20, before=2, after=3, change_low=0.5, change_high=1.5, verdict="worse")
    report = Report.empty()
    report.sources = [SourceFigures(name="a|b", held_out=loss), SourceFigures(name="unmeasured")]
    section = evaluation_section(report)
    assert "| a\\|b: loss | 20 | 2 | 3 | +0.5 to +1.5 | worse |" in section
    assert "unmeasured" not in section
