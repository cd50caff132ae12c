"""The web page, and what it needs to know of the model."""

from fastapi import APIRouter

router = APIRouter(tags=["Page"])
