"""What `predict --json` prints."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from psbench.predict.buying import Advice, Offer
from psbench.predict.speed import Doubt, Forecast, Prediction, Site, crossovers, measured_error

SCHEMA = 2
_NAMES = {"bandwidth": "bits_per_s", "latency": "latency_s", "spare_nodes": "server_nodes"}
_OF_A_SITE = ("nodes", "ranks_per_node", "shared_cores", "protocol", "gpus_per_node", "profile")


def stored(forecasts: Sequence[Forecast], advice: Advice | None) -> dict[str, Any]:
    content = {
        "prediction_schema": SCHEMA,
        "predicted": True,
        "measured_error": measured_error(),
        "forecasts": [
            {
                "site": _site(own.site),
                "step": own.step._asdict(),
                "predictions": list(map(_prediction, own.predictions)),
            }
            for own in forecasts
        ],
        "crossovers": [
            vars(own)
            | {"axis": _NAMES.get(own.axis, own.axis)}
            | {"before": _site(own.before), "after": _site(own.after)}
            for own in crossovers(forecasts)
        ],
    }
    if advice:
        content |= {"job": asdict(advice.job), "offers": list(map(_offer, advice.offers))}
        named = {"cheapest": advice.cheapest, "fastest": advice.fastest}
        content |= {name: offer and _offer(offer) for name, offer in named.items()}
    return content


def _site(site: Site) -> dict[str, Any]:
    hardware = site.hardware
    return {_NAMES.get(name, name): getattr(hardware, name) for name in (*_OF_A_SITE, *_NAMES)} | {
        "cores_per_node": hardware.cores_per_node or hardware.ranks_per_node,
        "gpu": hardware.gpu if hardware.gpus_per_node else None,
    }


def _prediction(prediction: Prediction) -> dict[str, Any]:
    low, high = Doubt.together(list(prediction.doubts.values()))
    speed = prediction.samples_per_s
    return vars(prediction) | {"samples_per_s_range": [speed / high, speed / low]}


def _offer(offer: Offer) -> dict[str, Any]:
    times: dict[str, Any] = {"hours": offer.hours, "cost": offer.cost}
    times |= {f"{name}_range": [own * end for end in offer.doubt] for name, own in times.items()}
    measured = offer.samples_factor is not None
    plain = ("machines", "nodes", "least_hours", "samples_factor", "extrapolated", "fits")
    return (
        {"site": _site(offer.cluster.site), "prediction": _prediction(offer.prediction)}
        | {name: getattr(offer, name) for name in plain}
        | {name: own if measured else None for name, own in times.items()}
        | {"measured": measured, "in_time": measured and offer.in_time}
    )
