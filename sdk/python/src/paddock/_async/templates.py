"""Templates, and the store that holds them."""

import hashlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

from .. import _context, _errors
from .._call import Call, LocalPath, path, template_ref, words
from .._errors import InvalidError, NotFoundError, UnavailableError
from .._load import load
from .._models import Collected, ImageConfig, Layer, Prefetched, Template
from . import runtime
from .http import AsyncHTTP, events


class AsyncTemplates:
    _http: AsyncHTTP

    async def build_template(
        self,
        name: str,
        *,
        image: str | None = None,
        from_template: str | Template | None = None,
        dockerfile: LocalPath | None = None,
        dockerfile_text: str | None = None,
        layers: Sequence[Layer] | None = None,
        context: LocalPath | None = None,
        build_args: Mapping[str, str] | None = None,
        target: str | None = None,
        config: ImageConfig | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        workdir: str | None = None,
        shell: Sequence[str] | None = None,
        setup: Sequence[str] | None = None,
        start: str | None = None,
        ready: str | None = None,
        ready_timeout: int | None = None,
        no_cache: bool = False,
        log: Callable[[str], object] | None = None,
    ) -> Template:
        """Build a template from exactly one of the first five sources, and point `name` at it.

        Args:
            image: A reference to a registry.
            from_template: Another template.
            dockerfile: A Dockerfile, or the directory that holds it.
            dockerfile_text: A Dockerfile's text.
            layers: From `upload_layer`, lowest first, with the image's `config`.
            context: The directory that COPY and ADD read, less what .dockerignore names; that of `dockerfile`.
            setup: Commands that run in order, each like a RUN.
            start: A command that is left running in every sandbox.
            ready: A command that succeeds, within `ready_timeout` seconds, once the sandbox can be used.
            log: Gets each piece of the build's log, some of which repeats after a break. Commands wrote
                it, so it may hold a terminal's control codes.
        """
        if sum(source is not None for source in (image, from_template, dockerfile, dockerfile_text, layers)) != 1:
            raise InvalidError("give exactly one of image, from_template, dockerfile, dockerfile_text and layers")
        if config is not None and layers is None:
            raise InvalidError("config is only for layers")
        body: dict[str, Any] = {
            "name": name,
            "image": image,
            "from": from_template and template_ref(from_template),
            "upload": None if layers is None else {"layers": [layer.digest for layer in layers], "config": config},
            "env": env,
            "user": user,
            "workdir": workdir,
            "shell": words("shell", shell),
            "setup": words("setup", setup),
            "start": start,
            "ready": ready,
            "ready_timeout_seconds": ready_timeout,
            "no_cache": no_cache,
        }
        if dockerfile is not None or dockerfile_text is not None:
            recipe = await runtime.offload(lambda: _context.Recipe.read(dockerfile, dockerfile_text, context))
            digest = await self._upload_context(recipe)
            body["dockerfile"] = {"text": recipe.text, "context": digest, "args": build_args, "target": target}
        elif context is not None or build_args or target:
            raise InvalidError("context, build_args and target are only for a Dockerfile")
        return await self._build(Call("POST", path("templates"), body=body), log)

    async def template(self, name: str) -> Template:
        """Describe the template of a name, or of name@digest."""
        return await self._http.fetch(Template, Call("GET", path("templates", name)))

    async def templates(self, prefix: str | None = None) -> list[Template]:
        """List the templates, or those whose names start with `prefix`."""
        return await self._http.fetch_pages(list[Template], path("templates"), "templates", {"prefix": prefix})

    async def delete_template(self, name: str) -> None:
        """Remove a name, and leave its leases alone."""
        await self._http.read(Call("DELETE", path("templates", name)))

    async def upload_layer(self, tar: IO[bytes], *, digest: str | None = None) -> Layer:
        """Put a tar in the store, unless it is there. A compressed one needs the `digest` of its plain bytes."""
        digest = digest or await runtime.offload(lambda: _digest(tar))
        try:
            return await self._http.fetch(Layer, Call("GET", path("layers", digest)))
        except NotFoundError:
            pass
        return await self._http.fetch(Layer, Call("PUT", path("layers", digest), content=tar))

    async def prefetch(
        self, *, templates: Sequence[str] = (), images: Sequence[str] = (), pool: str | None = None
    ) -> Prefetched:
        """Have nodes fetch what will soon be leased, and build the images that are missing. It does not wait."""
        body = {"templates": words("templates", templates), "images": words("images", images), "pool": pool}
        return await self._http.fetch(Prefetched, Call("POST", path("prefetch"), body=body))

    async def collect(self) -> Collected:
        """Remove from the store the old blobs that nothing needs."""
        return await self._http.fetch(Collected, Call("POST", path("store", "collect")))

    async def _upload_context(self, recipe: _context.Recipe) -> str | None:
        if recipe.context is None:
            return None
        with tempfile.TemporaryFile() as tar:
            await runtime.offload(lambda: recipe.pack(tar))
            tar.seek(0)
            return (await self.upload_layer(tar)).digest

    async def _build(self, call: Call, log: Callable[[str], object] | None) -> Template:
        """Follow a build to its last event. After a break, the repeat joins the build if that is still running."""
        budget = self._http.retry_budget()
        while True:
            last: dict[str, Any] = {}
            try:
                async with self._http.attempt(call) as response:
                    async for last in events(response):
                        if log and last.get("log"):
                            log(last["log"])
                if "template" in last:
                    return load(Template, last["template"])
                if "error" in last:
                    break
                raise _errors.unavailable(f"the build's progress from {self._http.config.addr} ended early")
            except UnavailableError as error:
                await self._http.wait_out(error, budget)
        raise _errors.from_json(last["error"])


def _digest(file: IO[bytes]) -> str:
    start, sha256 = file.tell(), hashlib.sha256()
    while chunk := file.read(1 << 20):
        sha256.update(chunk)
    file.seek(start)
    return "sha256:" + sha256.hexdigest()
