"""Real data that others host."""

import xarray as xr

from xguard.arguments import listed
from xguard.cache import is_url, retrieve

SAMPLES = {
    "ahccd": (
        "https://raw.githubusercontent.com/Ouranosinc/xclim-testdata/v2025.4.29/data/sdba/"
        "ahccd_1950-2013.nc",
        "sha256:7e9a1f61c1d04ca257b09857a82715f1fa3f0550d77f97b7306d4eaaf0c70239",
    ),
}


def fetch(source: str, *, known_hash: str | None = None) -> xr.Dataset:
    """Open a NetCDF file, downloading it once: a sample's name, or a URL with its `known_hash`.

    "ahccd" is daily maximum temperature and rain at three stations, 1950 to 2013, from Environment
    and Climate Change Canada's homogenised records, as hosted by Ouranos.
    """
    url, checksum = SAMPLES.get(source, (source, known_hash))
    if not is_url(url):
        raise ValueError(f"{source!r} is not a sample. Give a URL, or one of {listed(SAMPLES)}.")
    return xr.open_dataset(retrieve(url, checksum))
