"""The search, on a made-up machine whose speeds and errors follow a formula."""

from itertools import cycle, islice
from types import SimpleNamespace

import pytest

from benchmill.config import ConfigError, load_mapping
from benchmill.deploy.tune import answer, tuner
from benchmill.deploy.tune.space import Space, goal_of
from benchmill.machine.fingerprint import this_machine
from benchmill.machine.gpus import Gpus
from benchmill.results.rows import plan_columns
from benchmill.runner.pauses import active_time
from benchmill.table.bounds import Bounds
from benchmill.table.measurements import group
from benchmill.table.sizing import Demand
from benchmill.table.sources import Source
from benchmill.tasks.inference import search as inference_search
from benchmill.tasks.inference.spec import LIMITS
from tests.analysis.made import command, ended, figure
from tests.doubles.tensorrt_target import GPU

PACKAGES = dict.fromkeys(("torch", "onnxruntime", "openvino", "tensorrt"), "1")
MACHINE = this_machine(False).model_copy(update={"cpus": 8, "packages": PACKAGES})
FAMILIES = {"pytorch": 1, "onnxruntime": 3, "openvino": 3.2, "tensorrt": 5}
THREADS = {None: 1, 8: 1, 4: 1.08, 2: 0.7, 1: 0.4}
FACTS = {"flops": 10, "convolution_flops": 9, "input_shapes": [[3, 8, 8]], "channels_last": True}


def speed(settings):
    """Samples a second. ONNX Runtime gains more from a batch, and overtakes OpenVINO."""
    gain = 0.06 if settings.runtime == "onnxruntime" else 0.01
    batch = 1 + gain * min(settings.batch_size.bit_length() - 1, 5)
    narrow = 2 * 0.9 ** len(settings.float_layers) if settings.precision == "int8" else 1
    narrow *= 0.8 if settings.quantization == "dynamic" else 1
    narrow *= 0.9 if settings.streams > 1 else 1
    return 100 * FAMILIES[settings.runtime] * narrow * THREADS[settings.threads] * batch


class Rounds:
    """The host's speed halves from each round to the next, unless `drift` is 1."""

    pace = 0.0

    def __init__(self, error=lambda settings: 0.01, top1=None, drift=0.5, stop_at=None, **rules):
        """Each of the `rules` is a test of a target's settings: `made_up`, `oom` or `unbuilt`."""
        self.runs, self._error, self._top1 = {}, error, top1
        self._drift, self._stop_at, self._rules = drift, stop_at, rules

    def _is(self, rule, target):
        return rule in self._rules and self._rules[rule](target.settings)

    def interleaves(self, first, others):
        return True

    def seconds(self, label, targets):
        return len(targets)

    def built(self, targets):
        return {target.name for target in targets if not self._is("unbuilt", target)}

    def run(self, label, targets, deadline, planned_end=None):
        if label == self._stop_at or len(self.built(targets)) < len(targets):
            return None
        self.runs[label] = targets
        rows, first = [], None
        for target in targets:
            settings, columns = target.settings, plan_columns(target) | {"device": "cpu"}
            del columns["target"]
            error = self._error(settings) if settings.precision == "int8" else 1e-6
            columns["flags"] = "random-calibration" if self._is("made_up", target) else ""
            oom = settings.batch_size > 32 or self._is("oom", target)
            if oom or error > (target.effort.max_error or LIMITS["int8"]):
                status = "oom" if oom else "invalid"
                rows.append(ended(target.name, status, reason="so it goes", **columns))
                continue
            first, rate = first or target, speed(settings) * self._drift ** len(self.runs)
            ms = 1e3 * settings.batch_size / rate
            values = {"throughput": rate, "latency_mean": ms, "latency_max": 1.2 * ms}
            values |= {"output_error": error, "speedup": speed(settings) / speed(first.settings)}
            values |= {"top1": self._top1(settings), "agreement": 99} if self._top1 else {}
            for metric, value in values.items():
                reason = f"against {first.name}" * (metric == "speedup")
                rows.append(figure(target.name, value, 0.002, metric, reason=reason, **columns))
        return Source(label, None, group(rows))


@pytest.fixture
def tune(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmill.machine.host.cpu_computes_in", lambda precision: False)

    def tune(rounds, bounds=None, budget=1000, blame=(), gpu=None, weights="pretrained", **keys):
        how = {"strict": keys.pop("strict", True)}
        config = {
            "device": "cuda" if gpu else "cpu",
            "models": {"m": {"torchvision": "resnet18", "weights": weights}},
            "benchmarks": {"b": {"task": "inference", "model": "m", **keys}},
        }
        suite = load_mapping(config, tmp_path, {})
        machine = MACHINE.model_copy(update={"gpus": Gpus(usable=(gpu,))}) if gpu else MACHINE
        space, layers = (
            Space(suite, goal_of(suite), machine, FACTS, bounds or Bounds()),
            iter(blame),
        )
        monkeypatch.setattr(tuner.Tuner, "_find_layers", lambda self, _: next(layers, []))
        searcher = tuner.Tuner(space, rounds, bounds or Bounds(), lambda line: None)
        return searcher.tune(active_time() + budget, **how)

    return tune


def test_it_finds_the_lowest_latency_though_the_host_drifts_and_spares_clear_losers(tune):
    rounds = Rounds()
    result = tune(rounds)
    assert result.winner.name == "openvino int8, batch 1, threads=4"
    assert result.speedup[0] == "pytorch fp32, batch 1, threads=4"
    assert result.speedup[1].value == pytest.approx(3.2 * 2)
    assert result.winner.source.name == "final"
    assert rounds.runs["final"][0].settings.runtime == "pytorch"
    assert len(rounds.runs["final"]) <= 5


def test_it_climbs_to_the_best_batch_and_takes_running_out_of_memory_for_an_answer(tune):
    result = tune(Rounds(), scenario="offline")
    assert result.winner.name == "onnxruntime int8, batch 32, threads=4"
    assert "oom" in {trial.verdict for trial in result.screened}


@pytest.mark.parametrize("best", [4, 8])
def test_streams_are_searched_for_throughput_only(tune, monkeypatch, best):
    gains, usual = {1: 1, 2: 1.2, 4: 1.3, 8: 1.15} | {best: 1.4}, speed
    monkeypatch.setitem(globals(), "speed", lambda x: usual(x) * gains[x.streams])
    result = tune(Rounds(), scenario="offline", threads=8)
    assert result.winner.target.settings.streams == best
    assert {trial.target.settings.streams for trial in tune(Rounds()).screened} == {1}


def test_a_bound_on_latency_limits_the_batch(tune):
    # At batch 8 the mean is within the bound, but the slowest call is not.
    winner = tune(Rounds(drift=1), Bounds(latency=12), scenario="offline").winner
    assert winner.option.latency <= 12 and winner.measurement.row.batch_size == 4


def test_keys_that_the_config_names_keep_to_its_values_and_exclusions(tune):
    keys = {"runtime": ["ort", "openvino"], "precision": ["fp32", "int8"], "threads": [1, 2]}
    result = tune(Rounds(), **keys, exclude=[{"runtime": "openvino", "threads": 2}])
    assert result.winner.name == "onnxruntime int8, batch 1, threads=2"
    assert result.speedup[0] == "pytorch fp32, batch 1, threads=2"


def test_the_baseline_keeps_to_the_users_keys(tune):
    rounds = Rounds()
    result = tune(rounds, threads=1, memory_format="contiguous", deterministic=True)
    assert family(result.winner) == ("openvino", "int8")
    assert result.speedup[1].value == pytest.approx(3.2 * 2)
    measured = [target.settings for targets in rounds.runs.values() for target in targets]
    assert {settings.threads for settings in measured} == {1}
    eager = {(x.memory_format, x.deterministic) for x in measured if x.runtime == "pytorch"}
    assert eager == {("contiguous", True)}


def test_speedups_are_against_an_fp32_that_ran_or_there_are_none(tune):
    result = tune(Rounds(oom=lambda settings: settings.runtime == "pytorch"), threads=1)
    assert result.speedup[0] == "openvino fp32, batch 1, threads=1"
    assert result.speedup[1].value == pytest.approx(2)
    result = tune(Rounds(oom=lambda settings: settings.precision == "fp32"))
    assert family(result.winner) == ("openvino", "int8") and result.speedup is None
    assert {record["speedup"] for record in answer.tried(result)} == {None}
    assert not any("as fast" in line for line in answer.sentences(result))


def family(candidate):
    return candidate.measurement.row.runtime, candidate.measurement.row.precision


def calibrated(settings):
    return (settings.precision, settings.quantization) == ("int8", "static")


def test_int8_that_was_calibrated_on_noise_wins_only_with_random_weights(tune):
    result = tune(Rounds(made_up=calibrated), Bounds(error=0.05))
    assert result.winner.name == "onnxruntime int8, batch 1, quantization=dynamic, threads=4"
    timed = [record for record in answer.tried(result) if record["verdict"] == "needs --data"]
    assert [record["speedup"] for record in timed] == [6.4, 6.0]
    assert "--data" in answer.sentences(result)[-1]
    result = tune(Rounds(made_up=calibrated), runtime="openvino", precision="int8")
    assert result.winner is None and "--data" in answer.sentences(result)[-1]
    assert family(tune(Rounds(made_up=calibrated), weights="random").winner) == ("openvino", "int8")


def test_only_the_layout_that_auto_does_not_give_is_tried(tune):
    rounds = Rounds()
    tune(rounds, runtime="pytorch", precision="fp32", threads=1)
    tried = {(t.settings.memory_format, t.settings.cuda_graph) for t in rounds.runs["2"]}
    assert tried == {("auto", "auto"), ("contiguous", "auto")}


def test_a_gpu_measures_what_needs_no_build_first_and_wide_engines_last(tune):
    rounds = Rounds()
    tune(rounds, gpu=GPU.model_copy(update={"capability": (8, 0)}))
    seen, new = set(), []
    for targets in rounds.runs.values():
        families = {(t.settings.runtime, t.settings.precision) for t in targets}
        new += filter(None, [families - seen])
        seen |= families
    floats = ("fp32", "tf32", "fp16", "bf16")
    assert new == [
        {("pytorch", precision) for precision in floats},
        {("onnxruntime", precision) for precision in floats},
        {("tensorrt", "fp16"), ("tensorrt", "int8")},
        {("tensorrt", "fp32"), ("tensorrt", "tf32"), ("tensorrt", "bf16")},
    ]


def test_a_build_that_overruns_costs_only_its_own_candidates(tune):
    result = tune(Rounds(unbuilt=lambda settings: settings.precision == "int8"))
    assert family(result.winner) == ("openvino", "fp32") and result.confirmed
    assert "the budget left 2 candidates untried" in result.notes


def test_the_first_round_is_an_answer_however_short_the_budget(tune):
    rounds = Rounds(stop_at="final")
    rounds.seconds = lambda label, targets: 1e6
    assert family(tune(rounds).winner) == ("pytorch", "fp32")


def test_a_screening_never_passes_a_bound_on_p99_by_its_mean(tune):
    # openvino int8 has a mean of 1.45 ms at best, and its slowest call takes 1.74.
    result = tune(Rounds(drift=1, stop_at="final"), Bounds(latency=1.7))
    assert result.winner is None
    assert "fits" not in {record["verdict"] for record in answer.tried(result)}


def test_the_final_round_checks_unseen_samples_without_data_too(tune):
    def error(settings):
        return 0.12 if settings.scored_half == "second" else 0.01

    result = tune(Rounds(error=error), Bounds(error=0.1))
    assert family(result.winner) == ("openvino", "fp32") and result.confirmed


def test_blamed_layers_stay_in_float_until_int8_is_within_the_bound(tune):
    errors = {(): 0.5, ("a",): 0.1, ("a", "b"): 0.01}
    rounds = Rounds(error=lambda settings: errors[settings.float_layers])
    winner = tune(rounds, Bounds(error=0.05), blame=[["a"], ["b"]]).winner
    assert family(winner) == ("openvino", "int8")
    assert winner.target.settings.float_layers == ("a", "b")


def test_a_larger_max_error_lifts_the_limit_of_int8(tune):
    assert family(tune(Rounds(error=lambda _: 0.2)).winner) == ("openvino", "fp32")
    assert family(tune(Rounds(error=lambda _: 0.2), Bounds(error=0.3)).winner)[1] == "int8"


def test_accuracy_that_only_the_searchs_samples_show_does_not_win(tune, tmp_path):
    def top1(settings):
        return 80 if (settings.precision, settings.scored_half) == ("int8", "second") else 90

    result = tune(Rounds(top1=top1), Bounds(top1_loss=1), data_dir=str(tmp_path))
    assert {trial.verdict for trial in result.screened} == {"fits"}
    assert family(result.winner) == ("openvino", "fp32")


def test_when_nothing_fits_the_nearest_miss_is_named(tune):
    bounds = Bounds(latency=0.1)
    result = tune(Rounds(drift=1), bounds)
    assert result.winner is None
    assert answer.sentences(result)[1].startswith("the nearest miss is openvino int8")


class Arrivals(Rounds):
    """A request alone takes ten calls' time. Within the bound, half the offline rate holds."""

    def interleaves(self, first, others):
        return False

    def run(self, label, targets, deadline, planned_end=None):
        rows, self.runs[label] = [], targets
        for target in () if label == self._stop_at else targets:
            columns, rate = plan_columns(target) | {"device": "cpu"}, speed(target.settings)
            del columns["target"]
            values = {"latency_p99": 1e4 / rate}
            if values["latency_p99"] <= target.settings.max_latency:
                values["throughput"] = rate / 2
            else:
                columns["status"] = "failed"
            rows += [figure(target.name, x, 0.05, name, **columns) for name, x in values.items()]
        return Source(label, None, group(rows)) if rows else None


SERVER = {"scenario": "server", "boundary": "raw", "max_latency": 999, "threads": 8}


def test_capacity_is_held_to_the_bound_and_only_a_final_round_counts_replicas(tune):
    result, demand = tune(Arrivals(), Bounds(latency=50), **SERVER), Demand(rate=1500)
    assert family(result.winner) == ("onnxruntime", "int8")
    assert result.winner.target.settings.max_latency == 50
    assert {family(c) for c in result.finalists} == {family(result.winner)}
    assert result.speedup[1].value == pytest.approx(2 * 1.3 / 1.12)
    # It holds 390 a second, and is given 312.
    assert any("need 5 replicas" in line for line in answer.sentences(result, demand))
    hurried = tune(Arrivals(stop_at="final"), Bounds(latency=50), **SERVER)
    assert not any(" need " in line for line in answer.sentences(hurried, demand))


@pytest.mark.parametrize("strict", [False, True])
def test_a_slow_model_gets_one_finalist_and_by_default_the_time_to_count_replicas(
    tune, monkeypatch, strict
):
    monkeypatch.setitem(globals(), "speed", lambda settings, usual=speed: usual(settings) / 40)
    rounds, ends = Arrivals(), {}
    run = rounds.run
    rounds.run = lambda label, x, end, *more: ends.setdefault(label, end) and run(label, x, end)
    result = tune(rounds, Bounds(latency=999), budget=600, strict=strict, **SERVER)
    assert [target.effort.repeats for target in rounds.runs["final"]] == [3]
    assert (ends["final"] < active_time() + 600) == strict
    # At about 10 a second, no more than 10 requests wait, so no batch of 32 would fill.
    sizes = [each.target.settings.batch_size for each in result.screened]
    assert max(sizes) == 16


def test_from_a_batch_that_never_fills_the_next_is_one_that_does(tune, monkeypatch):
    monkeypatch.setitem(globals(), "speed", lambda settings, usual=speed: usual(settings) / 70)
    monkeypatch.setitem(inference_search._FIRST_BATCH, "cpu", 32)
    tune(rounds := Arrivals(), Bounds(latency=999), runtime="onnxruntime", **SERVER)
    # It holds 5.6 a second, so as many wait.
    assert {target.settings.batch_size for target in rounds.runs["2"]} == {1, 4, 32}


def test_a_family_that_holds_no_rate_is_left_once_another_holds_one(tune):
    result = tune(Arrivals(), Bounds(latency=50), **SERVER)
    assert [c.verdict for c in result.screened if family(c) == ("pytorch", "fp32")] == [
        "holds no rate"
    ]


def test_with_little_time_a_search_for_capacity_tries_what_is_quantized_first(tune):
    tune(rounds := Arrivals(), Bounds(latency=999), budget=4, **SERVER)
    assert {x.settings.precision for label in "23" for x in rounds.runs[label]} == {"int8"}


@pytest.mark.parametrize("stop_at", [None, "final"])
@pytest.mark.parametrize(("gain", "winner"), [(1.003, "static"), (1.2, "dynamic")])
def test_accuracy_is_not_given_up_for_a_tie(tune, monkeypatch, stop_at, gain, winner):
    def faster_if_dynamic(settings, usual=speed):
        return usual(settings) * (gain / 0.8 if settings.quantization == "dynamic" else 1)

    monkeypatch.setitem(globals(), "speed", faster_if_dynamic)
    errors = {"static": 0.075, "dynamic": 0.127}
    rounds = Rounds(lambda settings: errors[settings.quantization], stop_at=stop_at)
    result = tune(rounds, runtime="onnxruntime", precision="int8", quantization=list(errors))
    assert {c.target.settings.quantization for c in result.screened} == set(errors)
    assert result.winner.target.settings.quantization == winner
    eight_bit = (x.settings for x in rounds.runs.get("final", ()) if x.settings.precision == "int8")
    assert stop_at or next(eight_bit).quantization == winner


def test_an_unpaired_best_is_not_measured_again_to_set_the_scale(tune):
    rounds, measured = Arrivals(), []
    run = rounds.run

    def noting(label, targets, *limits):
        measured.extend(target.name for target in targets if label != "final")
        return run(label, targets, *limits)

    rounds.run = noting
    first, *others = tune(rounds, Bounds(latency=999), **SERVER).screened
    assert len(measured) == len(set(measured)) > 5
    for other in others:
        true = speed(other.target.settings) / speed(first.target.settings)
        assert other.speed / first.speed == pytest.approx(true)


def test_when_no_rate_holds_the_nearest_miss_has_the_lowest_latency(tune):
    result = tune(Arrivals(), Bounds(latency=1), **SERVER)
    lowest = min(c.measurement.value("latency_p99") for c in result.screened)
    assert result.winner is None and {c.verdict for c in result.screened} == {"holds no rate"}
    assert f"latency {lowest:.3g} ms at the lightest load" in answer.sentences(result)[1]


def test_a_round_takes_only_what_fits_in_the_time(tune):
    rounds = Rounds()
    tune(rounds, budget=6)
    assert len(rounds.runs["2"]) == 4  # Of 6 s, 1.2 are kept for the final round.


def test_without_a_final_round_the_best_so_far_wins_and_says_so(tune):
    result = tune(Rounds(stop_at="final"))
    assert family(result.winner) == ("openvino", "int8") and not result.finalists
    assert result.speedup[1].value == pytest.approx(3.2 * 2 * 1.08)
    assert "were not confirmed" in answer.sentences(result)[-1]
    assert "&lt;b&gt;" in answer.chart("<b>", result)


def test_random_weights_get_an_answer_and_no_package(tune, tmp_path, monkeypatch):
    searcher = SimpleNamespace(tune=lambda *_, **__: tune(Rounds(), weights="random", threads=1))
    started = SimpleNamespace(tuner=searcher, budget=600)
    monkeypatch.setattr("benchmill.deploy.tune.start.start", lambda *arguments: started)
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    result = command("tune", "resnet18", "--output", tmp_path / "shipped")
    assert result.exit_code == 0 and "Winner: openvino int8" in result.stdout
    assert "No package was written, since the weights are random" in result.stdout
    assert not (tmp_path / "shipped").exists()


def test_200_candidates_with_long_names_fit_100_columns(tune, capsys):
    layers = [f"encoder.layers.{n}.self_attention.output_projection" for n in range(4)]
    result = tune(Rounds(), precision="int8", float_layers=layers, scenario="offline")
    result.screened = list(islice(cycle(result.screened), 200))
    result.notes.append(f"{'a-long-organisation/a-long-model-name ' * 5}could not be profiled")
    answer.show(result)
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 100 and len(lines) < 60
    assert sum(line.startswith("*") and "winner" in line for line in lines) == 1
    assert any(line.startswith("Winner: ") for line in lines)


def test_the_table_names_a_candidate_by_what_varies(tune, capsys):
    answer.show(tune(Rounds(), runtime="pytorch", threads=1))
    winner = next(x for x in capsys.readouterr().out.splitlines() if x.startswith("*"))
    assert winner.split()[:4] == ["*", "final", "fp32", "#" * 10]


def test_long_names_take_the_room_of_the_bars(tune, capsys):
    keys = {"runtime": "onnxruntime", "precision": "int8", "threads": 1}
    answer.show(tune(Rounds(), float_layers=["encoder.layer.11"], **keys))
    table = capsys.readouterr().out.partition("Winner")[0]
    assert 'onnxruntime int8, float_layers=["encoder.layer.11"]' in table
    assert "#" not in table and "..." not in table


def test_several_workloads_are_refused(tune):
    with pytest.raises(ConfigError, match="one model at one size, and the config has 2"):
        tune(Rounds(), image_size=[64, 128])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["timm:resnet18", "--max-top1-loss", "1"], "needs labelled samples"),
        (["resnet18", "--max-top1-loss", "1"], "needs trained weights"),
        (["resnet18", "--data", "absent.csv"], "there is no file or folder"),
        (["resnet18", "--budget", "0"], "above 0"),
        (["resnet18", "resnet50"], "is a second"),
        (["resnet18", "--set", "smoke=true"], "cannot search with `smoke`"),
        (["acceptance", "--set", "only=matmul"], "nothing to tune"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = command("tune", *arguments, "--output", "shipped")
    assert result.exit_code == 2 and message in result.stderr
    assert list(tmp_path.iterdir()) == []
