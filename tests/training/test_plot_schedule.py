from types import SimpleNamespace

from nnunet_lungext.training import plot_schedule


def test_plot_schedule_spends_one_per_cent_of_the_time_and_ends_up_to_date(monkeypatch):
    clock, plotted_epochs = SimpleNamespace(now=0), []
    monkeypatch.setattr(plot_schedule, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def plot():
        plotted_epochs.append(epoch)
        clock.now += 2

    schedule = plot_schedule.PlotSchedule(plot)
    for epoch in range(50):  # noqa: B007
        clock.now += 10
        schedule.add_epoch()
    schedule.flush()
    schedule.flush()
    assert plotted_epochs == [0, 20, 40, 49]
