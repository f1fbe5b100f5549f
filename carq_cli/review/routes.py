"""The HTTP routes: the page's files and its JSON API."""

import mimetypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from typing import Any

import msgspec
from flask import Blueprint, Flask, Response, abort, jsonify, request, send_file
from werkzeug.exceptions import HTTPException

from carq_cli.annotations import Box, Point
from carq_cli.editing.lookup import get_track
from carq_cli.errors import CarqError
from carq_cli.prompts import Prompt
from carq_cli.review import views
from carq_cli.review.commands import CommandRequest
from carq_cli.review.dispatch import CommandHandler
from carq_cli.review.doubt_cache import list_class_names
from carq_cli.review.messages import describe_error
from carq_cli.review.scheduler import StaleRequestError
from carq_cli.review.session import ReviewSession
from carq_cli.review.workspace import Workspace

# The Windows registry may map .js to text/plain, which browsers refuse to run.
mimetypes.add_type("text/javascript", ".js")


class _PredictRequest(msgspec.Struct):
    id: int | None = None
    """The track to correct, or None for a new one."""
    box: Box | None = None
    points: tuple[Point, ...] = ()
    hover: bool = False
    """Whether it is a preview for the pointer, which any newer request makes stale."""


def create_app(session: ReviewSession) -> Flask:
    """Return the Flask application that serves `session`, without access control."""
    app = Flask(__name__, static_folder="page")

    @app.get("/")
    def get_page() -> Response:
        """Return index.html."""
        return app.send_static_file("index.html")

    @app.get("/api/results")
    def list_results() -> Response:
        """Return the results, with their doubt counts and done flags."""
        return jsonify(views.serialize_catalog(session.catalog))

    app.register_blueprint(_create_result_routes(session), url_prefix="/api/results/<key>")
    for error_type in (CarqError, OSError, msgspec.DecodeError, HTTPException):
        app.register_error_handler(error_type, _create_error_response)
    return app


def _create_result_routes(session: ReviewSession) -> Blueprint:
    """Return the routes of one result, whose URL prefix must have the variable `key`."""
    blueprint = Blueprint("result", __name__)

    def add_route(method: str, rule: str) -> Callable[[Callable[..., Any]], None]:
        """Register a function of a workspace and the variables of `rule`, which returns JSON."""

        def register_view(view: Callable[..., Any]) -> None:
            @blueprint.route(rule, methods=[method])
            @wraps(view)
            def call_view(key: str, **variables: Any) -> Response:
                if (entry := session.catalog.entries.get(key)) is None:
                    abort(400, "This result was removed or replaced. Reload the page.")
                with ExitStack() as stack:
                    with _report_unavailable():
                        workspace = stack.enter_context(session.pool.open_workspace(entry))
                    value = view(workspace, **variables)
                return value if isinstance(value, Response) else jsonify(value)

        return register_view

    add_route("GET", "/video")(views.serialize_video)
    add_route("GET", "/result")(views.serialize_result)
    add_route("GET", "/history")(views.serialize_history)

    @add_route("GET", "/status")
    def get_status(workspace: Workspace) -> Any:
        """Return the revision, the jobs and whether SAM is loaded."""
        return views.serialize_status(session, workspace)

    @add_route("GET", "/doubts")
    def get_doubts(workspace: Workspace) -> Any:
        """Return every doubt, the most severe first."""
        revision = workspace.revision
        return {"revision": revision, "doubts": [vars(doubt) for doubt in workspace.get_doubts()]}

    @add_route("GET", "/frames/<int:index>/image")
    def get_image(workspace: Workspace, index: int) -> Response:
        """Return frame `index` as a JPEG."""
        return Response(workspace.images.encode_jpeg(index), mimetype="image/jpeg")

    @add_route("GET", "/masks/<int:start>-<int:stop>")
    def get_masks(workspace: Workspace, start: int, stop: int) -> Any:
        """Return the RLE masks of `video.frames[start:stop]`. A range saves playback requests."""
        video = workspace.result.video
        return views.serialize_masks(video, video.frames[start:stop])

    @add_route("POST", "/frames/<int:index>/encode")
    def encode_frame(workspace: Workspace, index: int) -> None:
        """Cache SAM's features of frame `index`, ahead of the first prompt."""
        with suppress(StaleRequestError), session.scheduler.acquire_model(is_droppable=True):
            session.models.load_follower().cache_features(workspace.images.decode_frame(index))

    @add_route("POST", "/frames/<int:index>/predict")
    def predict_mask(workspace: Workspace, index: int) -> Any:
        """Return the RLE counts of the mask that the body's prompt gives in frame `index`."""
        body = _decode_body(_PredictRequest)
        id = 0 if body.id is None else get_track(workspace.result.video, body.id).id
        prompt = Prompt(id, index, box=body.box, points=body.points)
        try:
            with session.scheduler.acquire_model(is_droppable=body.hover):
                return {"mask": workspace.draw_mask(prompt, session.models).counts, "stale": False}
        except Exception as error:
            if not body.hover:
                # The page would retry any other status forever, which blocks its queue.
                abort(400, describe_error(error))
            return {"mask": None, "stale": isinstance(error, StaleRequestError)}

    @add_route("POST", "/commands")
    def run_command(workspace: Workspace) -> Any:
        """Run the body's command once, and return its reply."""
        body = _decode_body(CommandRequest)
        with _report_unavailable():
            reply = CommandHandler(body, workspace, session.queue, session.models).handle_request()
        workspace.entry.class_names = list_class_names(workspace.result.video)
        return msgspec.structs.asdict(reply) | {"revision": workspace.revision}

    @add_route("GET", "/jobs/<id>/download")
    def download_export(workspace: Workspace, id: str) -> Response:
        """Return the file that the export job `id` made for download."""
        for job in session.queue.list_jobs(workspace.entry):
            if job.spec.id == id and job.download_path:
                return send_file(job.download_path, as_attachment=True)
        abort(404, "This download has expired. Export again.")

    return blueprint


@contextmanager
def _report_unavailable() -> Iterator[None]:
    """Abort with 503 if a result cannot be opened or written, so that the page retries later."""
    try:
        yield
    except (CarqError, OSError) as error:
        abort(503, str(error))


def _decode_body(body_type: Any) -> Any:
    """Decode and validate the current request's JSON body as `body_type`."""
    return msgspec.json.decode(request.get_data(), type=body_type)


def _create_error_response(error: Exception) -> Response:
    """Return the message of `error` with its HTTP status, or else 400.

    It is plain text, because it may contain a user's text.
    """
    text, status = (
        (error.description, error.code)
        if isinstance(error, HTTPException)
        else (describe_error(error), 400)
    )
    return Response(str(text).encode(errors="replace"), status, mimetype="text/plain")
