import functools
import hashlib
import http.server
import threading

import numpy as np
import pytest
import xarray as xr
from scipy import fft
from systems import rms

import xguard
from xguard import datasets
from xguard.datasets import (
    colliding_shapes,
    kolmogorov_flow,
    lorenz,
    samples,
    simulation,
    viscous_burgers,
)
from xguard.datasets import kuramoto_sivashinsky as ks
from xguard.datasets import stochastic_navier_stokes as flow

SIMULATORS = [datasets.ks, datasets.burgers, datasets.lorenz96]


def test_ks_converges_at_fourth_order():
    start = datasets.ks(1).u.values[0].astype(float)
    exact, coarse, fine = (ks.integrate(start, 5, substeps=n)[-1] for n in (256, 16, 32))
    assert np.log2(rms(coarse - exact) / rms(fine - exact)) == pytest.approx(4, abs=0.5)
    assert rms(ks.integrate(start, 5)[-1] - exact) < 1e-5


def test_a_small_ks_wave_grows_at_the_linear_rate():
    k = 2 * np.pi * 7 / ks.LENGTH
    wave = 1e-8 * np.sin(k * np.arange(256) * ks.LENGTH / 256)
    growth = np.exp((k**2 - k**4) * 10 * ks.FRAME_STEP)
    np.testing.assert_allclose(ks.integrate(wave, 10)[-1], growth * wave, atol=1e-14)


def test_the_ks_mean_is_conserved_and_carries_the_pattern_along():
    start = datasets.ks(1).u.values[0].astype(float)
    speed = 0.25 / ks.FRAME_STEP  # one cell a frame
    moving, still = ks.integrate(start + speed, 6)[-1], ks.integrate(start, 6)[-1]
    assert moving.mean() == pytest.approx(start.mean() + speed, abs=1e-12)
    np.testing.assert_allclose(moving - speed, np.roll(still, 6), atol=1e-3)


def cole_hopf(start, time):
    """The exact solution of Burgers' equation, through the heat equation."""
    nu, k = viscous_burgers.VISCOSITY, 2 * np.pi * np.arange(513)
    modes = np.pad(fft.rfft(start, norm="forward"), (0, 513 - len(start) // 2 - 1))
    potential = fft.irfft(np.r_[0, modes[1:] / (1j * k[1:])], norm="forward")
    heat = fft.rfft(np.exp(-potential / (2 * nu))) * np.exp(-nu * k**2 * time)
    return (-2 * nu * fft.irfft(1j * k * heat) / fft.irfft(heat))[:: 1024 // len(start)]


def test_burgers_is_the_exact_solution():
    for u in datasets.burgers(trajectories=6).u.values.astype(float):
        for frame in (1, 30, 100):
            np.testing.assert_allclose(u[frame], cole_hopf(u[0], frame * 0.01), atol=1e-6)


def test_burgers_converges_at_fourth_order():
    start = np.sin(2 * np.pi * np.arange(512) / 512) / 2
    coarse, fine = (
        rms(viscous_burgers.integrate(start, 20, substeps=n)[-1] - cole_hopf(start, 0.2))
        for n in (2, 4)
    )
    assert np.log2(coarse / fine) == pytest.approx(4, abs=0.3)


def test_burgers_keeps_its_momentum_and_loses_energy_to_viscosity_alone():
    u = datasets.burgers(trajectories=4).u.values.astype(float)
    assert np.abs(u.mean(-1)).max() < 1e-7
    slope = fft.irfft(2j * np.pi * np.arange(65) * fft.rfft(u))
    dissipated = np.trapezoid(2 * viscous_burgers.VISCOSITY * (slope**2).mean(-1), dx=0.01)
    np.testing.assert_allclose((u[:, 0] ** 2 - u[:, -1] ** 2).mean(-1), dissipated, rtol=1e-3)


def test_burgers_starts_have_the_stated_spectrum():
    starts = datasets.burgers(1, trajectories=3000).u.values[:, 0]
    power = (np.abs(fft.rfft(starts, norm="forward")) ** 2).mean(0)[1:20]
    expected = 625**2 / ((2 * np.pi * np.arange(1, 20)) ** 2 + 25) ** 4
    np.testing.assert_allclose(power, expected, rtol=0.08)


def test_lorenz96_converges_at_fourth_order():
    start = datasets.lorenz96(1).u.values[0].astype(float)
    exact, coarse, fine = (lorenz.integrate(start, 4, substeps=n)[-1] for n in (64, 4, 8))
    assert np.log2(rms(coarse - exact) / rms(fine - exact)) == pytest.approx(4, abs=0.3)


def test_lorenz96_advection_conserves_energy_and_the_climate_is_the_known_one():
    u = datasets.lorenz96(trajectories=8).u.values.astype(float)
    assert np.abs((u * (lorenz.tendency(u) + u - 8)).sum(-1)).max() < 1e-9
    one = u[0, 0]
    assert lorenz.tendency(one)[0] == pytest.approx((one[1] - one[-2]) * one[-1] - one[0] + 8)
    assert (u**2).mean() == pytest.approx(8 * u.mean(), rel=0.01)  # forcing balances damping
    assert u.std() == pytest.approx(3.6, abs=0.1)


@pytest.mark.parametrize("simulate", SIMULATORS)
def test_each_dataset_is_seeded_and_labelled(simulate):
    many, single = simulate(6, trajectories=3, seed=5), simulate(4, seed=5)
    assert many.u.dims == ("trajectory", "time", "x")
    assert all(many[name].attrs["units"] == "1" for name in ("u", "time", "x"))
    xr.testing.assert_allclose(single, many.isel(trajectory=0, time=slice(4), drop=True), atol=1e-6)
    assert not single.equals(simulate(4, seed=6))


@pytest.mark.parametrize("simulate", SIMULATORS)
@pytest.mark.parametrize("bad", [{"frames": 0}, {"frames": 2.5}, {"trajectories": 0}, {"seed": -1}])
def test_a_bad_size_is_named(simulate, bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))}=.*whole number"):
        simulate(**bad)


class TestCache:
    @pytest.fixture
    def runs(self, monkeypatch):
        monkeypatch.setattr(simulation, "CACHED_VALUES", 400)
        calls, integrate = [], lorenz.integrate
        monkeypatch.setattr(
            lorenz, "integrate", lambda *a, **k: calls.append(1) or integrate(*a, **k)
        )
        return calls

    def test_only_a_long_run_is_kept_and_only_for_the_same_call(self, cache, runs):
        datasets.lorenz96(9)
        assert not cache.exists()
        xr.testing.assert_identical(datasets.lorenz96(10), datasets.lorenz96(10))
        assert len(runs) == 2
        for other in ({"frames": 11}, {"seed": 1}, {"trajectories": 2}):
            datasets.lorenz96(**{"frames": 10} | other)
        assert len(runs) == 5
        assert len(list(cache.iterdir())) == 4

    @pytest.mark.parametrize("damage", [lambda b: b[:99], lambda b: b[:900] + b"oops" + b[904:]])
    def test_a_damaged_file_is_made_again(self, cache, runs, damage):
        first = datasets.lorenz96(10)
        (path,) = cache.iterdir()
        path.write_bytes(damage(path.read_bytes()))
        for _ in range(2):
            xr.testing.assert_identical(datasets.lorenz96(10), first)
        assert len(runs) == 2

    def test_a_folder_that_cannot_be_written_only_costs_time(self, cache, runs):
        cache.write_text("a file is in the way")
        xr.testing.assert_identical(datasets.lorenz96(10), datasets.lorenz96(10))


class TestDownloads:
    @pytest.fixture
    def publish(self, tmp_path, monkeypatch):
        """Gives the URL, on loopback, and the hash of a file in `tmp_path`."""
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
        with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            yield lambda path: (
                f"http://127.0.0.1:{server.server_port}/{path.name}",
                "sha256:" + hashlib.sha256(path.read_bytes()).hexdigest(),
            )
            server.shutdown()

    def test_a_model_needs_the_right_hash(self, model, tmp_path, publish):
        model.save(path := tmp_path / "prior.safetensors")
        url, checksum = publish(path)
        with pytest.raises(ValueError, match="needs known_hash"):
            xguard.load(url)
        with pytest.raises(ValueError, match="does not match"):
            xguard.load(url, known_hash="0" * 64)
        assert xguard.load(url, known_hash=checksum).hash == model.hash

    def test_data_are_checked_and_fetched_once(self, record, tmp_path, publish, monkeypatch):
        record.to_netcdf(path := tmp_path / "record.nc")
        url, checksum = publish(path)
        with pytest.raises(ValueError, match="does not match"):
            datasets.fetch(url, known_hash="0" * 64)
        xr.testing.assert_identical(datasets.fetch(url, known_hash=checksum), record)
        path.unlink()
        monkeypatch.setitem(samples.SAMPLES, "mine", (url, checksum))
        xr.testing.assert_identical(datasets.fetch("mine"), record)

    def test_an_unknown_name_lists_the_samples(self):
        with pytest.raises(ValueError, match="one of 'ahccd'"):
            datasets.fetch("era5")

    def test_the_listed_hash_is_that_of_the_published_file(self, real_data):
        contents = (real_data / "stations" / "ahccd_1950-2013.nc").read_bytes()
        assert samples.SAMPLES["ahccd"][1] == "sha256:" + hashlib.sha256(contents).hexdigest()


class TestNavierStokes:
    @pytest.fixture(scope="class")
    @classmethod
    def start(cls):
        noise = np.random.default_rng(0).standard_normal((1, 48, 48))
        smooth = flow.coarsened(noise, 12)
        modes = np.zeros((1, 48, 25), complex)
        modes[:, np.r_[:6, -6:0], :7] = fft.rfft2(smooth - smooth.mean())
        return 60 * fft.irfft2(modes)

    @staticmethod
    def invariants(vorticity):
        k = fft.fftfreq(48, 1 / 48)
        power = abs(fft.fft2(vorticity)) ** 2
        return power.sum(), (power / np.maximum(k[:, None] ** 2 + k**2, 1)).sum()

    def test_free_flow_keeps_its_enstrophy_and_energy(self, start):
        end = flow.integrate(start, 4, None, viscosity=0, drag=0)[:, -1]
        assert rms(end - start) > 0.3 * rms(start)
        np.testing.assert_allclose(self.invariants(end), self.invariants(start), rtol=1e-4)

    def test_one_shell_of_wavenumbers_only_decays(self):
        x = np.arange(48) * 2 * np.pi / 48
        wave = (np.sin(3 * x + 4 * x[:, None]) + np.cos(5 * x))[None]
        decay = np.exp(-(25 * flow.VISCOSITY + flow.DRAG) * 2 * flow.FRAME_STEP)
        np.testing.assert_allclose(flow.integrate(wave, 2, None)[:, -1], decay * wave, atol=1e-10)

    def test_advection_has_its_sign_and_size(self):
        """For ψ = a (cos x + cos 2y) and ω = -Δψ, ω_t = -v·∇ω = 6 a² sin x sin 2y."""
        x, a = np.arange(48) * 2 * np.pi / 48, 1e-3
        start = a * (np.cos(x) + 4 * np.cos(2 * x[:, None]))[None]
        change = flow.integrate(start, 1, None, viscosity=0, drag=0)[:, 0] - start
        expected = 6 * a**2 * flow.FRAME_STEP * np.sin(x) * np.sin(2 * x[:, None])
        np.testing.assert_allclose(change[0], expected, atol=0.01 * expected.max())

    def test_the_forcing_adds_enstrophy_at_its_rate(self):
        """Each of eight modes has a mean square of a half."""
        rest, rng = np.zeros((300, 36, 36), np.float32), np.random.default_rng(0)
        forced = flow.integrate(rest, 1, rng, viscosity=0, drag=0)
        assert np.square(forced).mean() == pytest.approx(4 * flow.FRAME_STEP, rel=0.08)

    def test_the_rms_vorticity_is_the_papers(self):
        ds = datasets.navier_stokes(100, trajectories=2)
        assert ds.vorticity.dims == ("trajectory", "time", "y", "x")
        assert rms(ds.vorticity) == pytest.approx(3.07, rel=0.08)


def test_collisions_keep_momentum_and_energy():
    places = np.array([[[10.0, 60.0], [14.0, 16.0], [45.0, 30.0]]])
    path, velocities = colliding_shapes.move(places, np.array([[[0, 2.0], [0, -1], [0, 0]]]), 12)
    assert abs(velocities[0, -1, 0] - velocities[0, 0, 0]).max() > 1
    np.testing.assert_allclose(velocities.sum(2)[0], [[0, 1]] * 12, atol=1e-12)
    np.testing.assert_allclose(np.square(velocities).sum((2, 3)), 5)
    light = colliding_shapes.render(path, 64).sum((2, 3))
    np.testing.assert_allclose(light, light.mean(), rtol=0.01)
    assert datasets.shapes(trajectories=2).brightness.shape == (2, 16, 64, 64)


def test_kolmogorov_flow_from_rest_follows_the_laminar_solution():
    path = kolmogorov_flow.integrate(np.zeros((1, 64, 64)), 3)[0]
    rate, times = 0.1 + 1e-3 * 16, 0.2 * np.arange(1, 4)
    profile = -4 * np.cos(4 * 2 * np.pi * np.arange(64) / 64)
    exact = np.outer((1 - np.exp(-rate * times)) / rate, profile)
    np.testing.assert_allclose(path, np.broadcast_to(exact[..., None], path.shape), atol=1e-8)


def test_kolmogorov_flow_is_turbulent():
    flow = xguard.datasets.kolmogorov(2).vorticity
    assert flow.shape == (2, 64, 64)
    assert 3 < flow.std("x").mean() < 6
