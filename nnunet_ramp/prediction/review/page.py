"""`review.csv` and `review.html`."""

from collections.abc import Callable, Sequence
from pathlib import Path

from nnunet_ramp.annotation.colours import structure_colours
from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.display.overlays import Picture
from nnunet_ramp.display.pages import render_page
from nnunet_ramp.prediction.review.findings import ScanReview
from nnunet_ramp.tables import write_csv

REVIEW_FILE, REVIEW_PAGE = "review.csv", "review.html"
_PICTURED = 100
_HEADER = ("rank", "case", "case_score", "structure", "score", "size", "unit", "usual_from", "usual_to", "findings")


def write_review(
    folder: Path,
    model: str,
    scheme: LabelScheme,
    flat: bool,
    reviews: Sequence[ScanReview],
    failed: Sequence[str],
    pictures: Callable[[str], list[Picture]],
) -> None:
    unit = "% of the image" if flat else "ml"
    rows: list[Sequence[object]] = [(None, case, *[None] * 7, "not predicted") for case in failed]
    for rank, review in enumerate(reviews, 1):
        for mask in review.masks:
            sizes = float(f"{mask.size:.4g}"), unit, *(mask.usual_size or (None, None))
            scores = round(review.score, 4), mask.structure, round(mask.score, 4)
            rows.append((rank, review.case, *scores, *sizes, " | ".join(mask.findings)))
    write_csv(folder / REVIEW_FILE, _HEADER, rows)
    render_page(
        "nnunet_ramp.prediction.review",
        "review.html",
        folder / REVIEW_PAGE,
        model=model,
        colours=structure_colours(scheme.structures),
        unit=unit,
        reviews=reviews,
        failed=failed,
        pictures={review.case: pictures(review.case) for review in reviews[:_PICTURED]},
    )
