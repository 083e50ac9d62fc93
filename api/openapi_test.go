package api_test

import (
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/apitest"
)

func TestDocumentMatchesTheWireTypes(t *testing.T) {
	schemas := apitest.Document().Components.Schemas
	checked := map[string]bool{}
	for method := range reflect.TypeFor[*api.Client]().Methods() {
		for _, goType := range slices.Concat(slices.Collect(method.Type.Ins()), slices.Collect(method.Type.Outs())) {
			if schema := schemas[goType.Name()]; schema != nil && goType.Kind() == reflect.Struct {
				matchSchema(t, goType.Name(), goType, schema.Value, checked)
			}
		}
	}
	// No method of the client takes or returns these directly.
	for _, value := range []any{
		api.SignalRequest{},
		api.LeaseList{},
		api.PoolList{},
		api.NodeList{},
		api.ProcessList{},
		api.FileList{},
		api.TemplateList{},
		api.BuildEvent{},
		api.OutputEvent{},
		api.SnapshotList{},
		api.VolumeRequest{},
		api.VolumeList{},
		api.TenantRequest{},
		api.TenantList{},
		api.ShareRequest{},
		api.TokenList{},
		api.ErrorBody{},
	} {
		goType := reflect.TypeOf(value)
		require.Contains(t, schemas, goType.Name())
		matchSchema(t, goType.Name(), goType, schemas[goType.Name()].Value, checked)
	}
	for name, schema := range schemas {
		require.True(t, checked[name] || len(schema.Value.Properties) == 0, "no Go type is held to the schema %s", name)
	}
}

func matchSchema(t *testing.T, where string, goType reflect.Type, schema *openapi3.Schema, checked map[string]bool) {
	if len(schema.AllOf) == 1 {
		schema = schema.AllOf[0].Value
	}
	if goType.Kind() == reflect.Pointer {
		goType = goType.Elem()
	}
	want := "object"
	switch kind := goType.Kind(); {
	case kind == reflect.String || goType == reflect.TypeFor[time.Time]() || goType == reflect.TypeFor[[]byte]():
		want = "string"
	case kind == reflect.Bool:
		want = "boolean"
	case kind == reflect.Float64:
		want = "number"
	case kind == reflect.Slice:
		want = "array"
		matchSchema(t, where+"[]", goType.Elem(), schema.Items.Value, checked)
	case kind == reflect.Map:
		matchSchema(t, where+"{}", goType.Elem(), schema.AdditionalProperties.Schema.Value, checked)
	case kind == reflect.Struct:
		checked[goType.Name()] = true
		var names, required []string
		if _, judged := goType.MethodByName("Verdict"); judged {
			names, required = []string{"verdict"}, []string{"verdict"}
		}
		for _, field := range reflect.VisibleFields(goType) {
			name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
			if field.Anonymous || !field.IsExported() || name == "-" {
				continue
			}
			property := schema.Properties[name]
			require.NotNil(t, property, "%s.%s is not in the document", where, name)
			if names = append(names, name); options == "" {
				required = append(required, name)
			}
			// The error of an ErrorBody is a pointer, but never nil.
			nullable := field.Type.Kind() == reflect.Pointer && options == "" && goType != reflect.TypeFor[api.ErrorBody]()
			require.Equal(t, nullable, property.Value.Nullable, "is %s.%s nullable?", where, name)
			matchSchema(t, where+"."+name, field.Type, property.Value, checked)
		}
		require.ElementsMatch(t, names, slices.Collect(maps.Keys(schema.Properties)), "the fields of %s", where)
		require.ElementsMatch(t, required, schema.Required, "the required fields of %s", where)
	default:
		want = "integer"
	}
	require.True(t, schema.Type.Is(want), "%s is %v in the document, but %s in Go", where, schema.Type, want)
}

func TestDocumentHasTheLimits(t *testing.T) {
	for field, limit := range map[string]float64{
		"LeaseRequest.ttl_seconds":           api.MaxTTL.Seconds(),
		"LeaseRequest.wait_seconds":          api.MaxWait.Seconds(),
		"LeaseRequest.standby_after_seconds": api.MaxTTL.Seconds(),
		"SnapshotRequest.ttl_seconds":        api.MaxKeep.Seconds(),
		"PauseRequest.ttl_seconds":           api.MaxKeep.Seconds(),
		"ForkRequest.count":                  api.MaxFork,
		"ResumeRequest.wait_seconds":         api.MaxWait.Seconds(),
		"GroupRequest.count":                 api.MaxGroup,
		"ExecRequest.timeout_seconds":        api.MaxTimeout.Seconds(),
		"ProcessRequest.timeout_seconds":     api.MaxTTL.Seconds(),
		"ExecRequest.max_output_bytes":       api.MaxOutputBytes,
	} {
		schema, name, _ := strings.Cut(field, ".")
		require.Equal(t, &limit, apitest.Document().Components.Schemas[schema].Value.Properties[name].Value.Max, field)
	}
	require.Equal(t, new(uint64(api.MaxVolumes)), apitest.Document().Components.Schemas["VolumeMounts"].Value.MaxItems)
}
