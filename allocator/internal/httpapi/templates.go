package httpapi

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"

	"github.com/paddock-rl/paddock/allocator/internal/templates"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/routes"
)

// templateHandlers serves templates, their layers and the store.
func templateHandlers(p Parts) handlers {
	return handlers{
		routes.BuildTemplate: func(w http.ResponseWriter, r request) error { return buildTemplate(w, r, p.Builder) },
		routes.ListTemplates: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			limit, err := r.limit()
			if err != nil {
				return nil, err
			}
			return p.Catalog.List(r.Context(), r.tenant, ledger.Page{Prefix: r.query.Get("prefix"), After: r.query.Get("next"), Limit: limit})
		}),
		routes.GetTemplate: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			return p.Catalog.Inspect(r.Context(), r.tenant, r.PathValue("name"))
		}),
		routes.DeleteTemplate: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			return nil, p.Catalog.Delete(r.Context(), r.tenant, r.PathValue("name"))
		}),
		routes.GetLayer: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			return p.Catalog.Layer(r.Context(), r.tenant, r.PathValue("digest"))
		}),
		routes.PutLayer: func(w http.ResponseWriter, r request) error {
			body := layerBody{http.MaxBytesReader(w, r.Body, api.MaxLayerBytes)}
			return httpio.JSON(w, r.Request, r.route.Status, func(httpio.NoBody) (any, error) {
				return p.Catalog.PutLayer(r.Context(), r.tenant, r.PathValue("digest"), body)
			})
		},
		routes.Prefetch: withJSON(func(r request, body api.PrefetchRequest) (any, error) {
			return p.Prefetcher.Prefetch(r.Context(), r.tenant, body)
		}),
		// The body is decoded so that a field like dry_run is refused, not passed over.
		routes.CollectStore: withJSON(func(r request, _ struct{}) (any, error) {
			return p.Collector.Collect(r.Context())
		}),
	}
}

// buildTemplate answers with an error's own status until the build is accepted, and with a stream from then on.
func buildTemplate(w http.ResponseWriter, r request, builder *templates.Builder) error {
	var body api.TemplateRequest
	if err := httpio.Decode(w, r.Request, &body); err != nil {
		return err
	}
	encoder, streaming := json.NewEncoder(w), false
	encoder.SetEscapeHTML(false)
	send := func(event api.BuildEvent) {
		w.Header().Set("Content-Type", "application/x-ndjson")
		streaming = true
		// A caller that has gone ends the request's context.
		_ = encoder.Encode(event)
		_ = http.NewResponseController(w).Flush()
	}
	template, err := builder.Build(r.Context(), r.tenant, body, func(log string) { send(api.BuildEvent{Log: log}) })
	switch {
	case !streaming:
		return err
	case err == nil:
		send(api.BuildEvent{Template: &template})
	default:
		failure, ok := errors.AsType[*api.Error](err)
		if !ok {
			failure = api.Errorf(api.CodeUnavailable, "%v", err)
		}
		send(api.BuildEvent{Error: failure})
	}
	return nil
}

// layerBody makes an error in reading an upload the caller's fault, where it would otherwise count as the platform's.
type layerBody struct{ io.Reader }

func (b layerBody) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
	if _, over := errors.AsType[*http.MaxBytesError](err); over {
		err = httpio.TooLarge(api.MaxLayerBytes)
	} else if err != nil && !errors.Is(err, io.EOF) {
		err = api.Errorf(api.CodeInvalid, "the request's body was cut short: %v", err)
	}
	return n, err
}
