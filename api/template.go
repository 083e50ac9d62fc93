package api

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"io"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/internal/routes"
)

// Limits past which a template's request is refused.
const (
	MaxLayers           = 256
	MaxLayerBytes       = 64 << 30 // one layer or build context, uncompressed
	MaxDockerfileBytes  = 1 << 20
	MaxSetupCommands    = 128
	MaxReadyTimeout     = time.Hour
	MaxPrefetch         = 1000 // templates and images in one request
	maxReferenceBytes   = 512
	maxDefaultArgvBytes = 64 << 10
)

// Layer is a tar in the store, named by the SHA-256 of its uncompressed bytes.
type Layer struct {
	Digest string `json:"digest"`
	Size   int64  `json:"size"`
}

// ImageConfig is what an image says about its commands. The fields mean what they mean in a Dockerfile.
type ImageConfig struct {
	// Env holds NAME=value.
	Env        []string `json:"env,omitempty"`
	User       string   `json:"user,omitempty"`
	WorkDir    string   `json:"workdir,omitempty"`
	Shell      []string `json:"shell,omitempty"`
	Entrypoint []string `json:"entrypoint,omitempty"`
	Cmd        []string `json:"cmd,omitempty"`
}

// Upload is an image whose layers were put in the store beforehand.
type Upload struct {
	// Layers are digests, lowest first.
	Layers []string    `json:"layers"`
	Config ImageConfig `json:"config,omitzero"`
}

// Dockerfile is a build of a Dockerfile.
type Dockerfile struct {
	Text string `json:"text"`
	// Context is the digest of a layer that holds the files for COPY and ADD, with .dockerignore applied.
	Context string            `json:"context,omitempty"`
	Args    map[string]string `json:"args,omitempty"`
	// Target is the stage to build. The default is the last.
	Target string `json:"target,omitempty"`
}

// TemplateRequest builds a template, and points Name at it.
type TemplateRequest struct {
	Name string `json:"name"`

	// Exactly one of these four is the source. Image is a reference to a registry, and From a
	// template's name or name@digest.
	Image      string      `json:"image,omitempty"`
	Upload     *Upload     `json:"upload,omitempty"`
	Dockerfile *Dockerfile `json:"dockerfile,omitempty"`
	From       string      `json:"from,omitempty"`

	// These override what the source says, and hold for Setup too.
	Env     map[string]string `json:"env,omitempty"`
	User    string            `json:"user,omitempty"`
	WorkDir string            `json:"workdir,omitempty"`
	Shell   []string          `json:"shell,omitempty"`
	// Setup commands run in order, each like a RUN.
	Setup []string `json:"setup,omitempty"`
	// Start is left running in every sandbox, and Ready succeeds once the sandbox can be used.
	Start               string `json:"start,omitempty"`
	Ready               string `json:"ready,omitempty"`
	ReadyTimeoutSeconds int    `json:"ready_timeout_seconds,omitempty"`

	// NoCache runs every step again, and reads a registry's layers again.
	NoCache bool `json:"no_cache,omitempty"`
}

// Digest identifies what r asks for, apart from Name and NoCache. A Template's RequestDigest is this.
func (r TemplateRequest) Digest() string {
	r.Name, r.NoCache = "", false
	text, _ := json.Marshal(r) // It holds nothing that JSON cannot express.
	sum := sha256.Sum256(text)
	return "sha256:" + hex.EncodeToString(sum[:])
}

// Template describes what a name points at.
type Template struct {
	Name   string `json:"name"`
	Digest string `json:"digest"`
	// Size is that of the layers, uncompressed. Templates share the layers that they have in common.
	Size int64 `json:"size"`
	// Source tells a person where the template came from.
	Source  string    `json:"source"`
	BuiltAt time.Time `json:"built_at"`
	// RequestDigest is TemplateRequest.Digest of the request that built it, if one did.
	RequestDigest string `json:"request_digest,omitempty"`

	// A list leaves the rest out.
	Layers              []Layer     `json:"layers,omitempty"`
	Config              ImageConfig `json:"config,omitzero"`
	Start               string      `json:"start,omitempty"`
	Ready               string      `json:"ready,omitempty"`
	ReadyTimeoutSeconds int         `json:"ready_timeout_seconds,omitempty"`
}

// TemplateList is one page of templates, by name. Next, if set, is the cursor of the page after it.
type TemplateList struct {
	Templates []Template `json:"templates"`
	Next      string     `json:"next"`
}

// BuildEvent is one line of a build's progress. The last has Template or Error. One with no field
// only shows that the build is alive.
type BuildEvent struct {
	// Log is the next piece of the log, which need not end a line. Commands wrote some of it.
	Log      string    `json:"log,omitempty"`
	Template *Template `json:"template,omitempty"`
	Error    *Error    `json:"error,omitempty"`
}

// PrefetchRequest names what will soon be leased.
type PrefetchRequest struct {
	// Pool limits the fetching to the nodes of one pool. The default is the pool "default".
	Pool      string   `json:"pool,omitempty"`
	Templates []string `json:"templates,omitempty"`
	Images    []string `json:"images,omitempty"`
}

// Prefetched sorts the entries of a PrefetchRequest by what became of them.
type Prefetched struct {
	// Fetching exist, and a node has them or has been told to get them.
	Fetching []string `json:"fetching"`
	// Building are images that will be fetched once they are built.
	Building []string `json:"building"`
	// Unknown are templates that do not exist.
	Unknown []string `json:"unknown"`
}

// Collected counts what a collection removed from the store.
type Collected struct {
	Blobs int   `json:"blobs"`
	Bytes int64 `json:"bytes"`
	// Temporaries are the remains of writes that never finished.
	Temporaries int `json:"temporaries"`
	// Referenced counts the blobs that something still needs.
	Referenced int `json:"referenced"`
}

// Validate returns an *Error that names the first bad field.
func (r TemplateRequest) Validate() error {
	if err := cmp.Or(CheckName("name", r.Name), r.checkSource()); err != nil {
		return err
	}
	if len(r.Setup) > MaxSetupCommands {
		return Errorf(CodeInvalid, "setup has %d commands; the limit is %d", len(r.Setup), MaxSetupCommands)
	}
	if slices.ContainsFunc(r.Setup, func(command string) bool { return strings.TrimSpace(command) == "" }) {
		return Errorf(CodeInvalid, "setup holds an empty command")
	}
	if limit := int(MaxReadyTimeout.Seconds()); r.ReadyTimeoutSeconds < 0 || r.ReadyTimeoutSeconds > limit {
		return Errorf(CodeInvalid, "ready_timeout_seconds must be from 1 to %d, not %d", limit, r.ReadyTimeoutSeconds)
	}
	if r.WorkDir != "" && !path.IsAbs(r.WorkDir) {
		return Errorf(CodeInvalid, "workdir %.80q must be an absolute path", r.WorkDir)
	}
	if len(r.Shell) > 0 && r.Shell[0] == "" {
		return Errorf(CodeInvalid, "shell[0] is empty; it must name a program")
	}
	return cmp.Or(
		checkEnv(r.Env),
		checkText("user", r.User, maxUserBytes),
		checkText("workdir", r.WorkDir, MaxPathBytes),
		checkText("shell", strings.Join(r.Shell, " "), maxDefaultArgvBytes),
		checkText("setup", strings.Join(r.Setup, " "), MaxCommandBytes),
		checkText("start", r.Start, maxDefaultArgvBytes),
		checkText("ready", r.Ready, maxDefaultArgvBytes),
	)
}

func (r TemplateRequest) checkSource() error {
	var given []error
	if r.Image != "" {
		given = append(given, CheckImage("image", r.Image))
	}
	if r.Upload != nil {
		given = append(given, r.Upload.check())
	}
	if r.Dockerfile != nil {
		given = append(given, r.Dockerfile.check())
	}
	if r.From != "" {
		_, _, err := SplitTemplate(r.From)
		if err != nil {
			err = Errorf(CodeInvalid, "from: %v", err)
		}
		given = append(given, err)
	}
	if len(given) != 1 {
		return Errorf(CodeInvalid, "give exactly one of image, upload, dockerfile and from")
	}
	return given[0]
}

func (u Upload) check() error {
	if len(u.Layers) == 0 || len(u.Layers) > MaxLayers {
		return Errorf(CodeInvalid, "upload.layers must have 1 to %d digests, not %d", MaxLayers, len(u.Layers))
	}
	for _, digest := range u.Layers {
		if err := CheckDigest("upload.layers", digest); err != nil {
			return err
		}
	}
	return nil
}

func (d Dockerfile) check() error {
	if strings.TrimSpace(d.Text) == "" {
		return Errorf(CodeInvalid, "dockerfile.text is required")
	}
	if d.Context != "" {
		if err := CheckDigest("dockerfile.context", d.Context); err != nil {
			return err
		}
	}
	args := slices.Concat(slices.Collect(maps.Keys(d.Args)), slices.Collect(maps.Values(d.Args)))
	return cmp.Or(
		checkText("dockerfile.text", d.Text, MaxDockerfileBytes),
		checkText("dockerfile.args", strings.Join(args, "="), MaxEnvBytes),
		checkText("dockerfile.target", d.Target, maxNameBytes),
	)
}

// Validate returns an *Error that names the first bad field.
func (r PrefetchRequest) Validate() error {
	if n := len(r.Templates) + len(r.Images); n < 1 || n > MaxPrefetch {
		return Errorf(CodeInvalid, "templates and images must have 1 to %d entries in all, not %d", MaxPrefetch, n)
	}
	if r.Pool != "" {
		if err := CheckName("pool", r.Pool); err != nil {
			return err
		}
	}
	for _, ref := range r.Templates {
		if _, _, err := SplitTemplate(ref); err != nil {
			return err
		}
	}
	for _, ref := range r.Images {
		if err := CheckImage("images", ref); err != nil {
			return err
		}
	}
	return nil
}

// CheckDigest checks the digest of a layer or a template.
func CheckDigest(field, value string) error {
	if !digestPattern.MatchString(value) {
		return Errorf(CodeInvalid, "%s: %.80q must be sha256: and 64 lower-case hex digits", field, value)
	}
	return nil
}

// CheckImage checks what can be checked of an image's reference without parsing it.
func CheckImage(field, value string) error {
	if value == "" || len(value) > maxReferenceBytes || strings.ContainsFunc(value, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return Errorf(CodeInvalid, "%s: %.80q is not a reference like python:3.13 or ghcr.io/team/app@sha256:…", field, value)
	}
	return nil
}

// BuildTemplate builds a template and points its name at it. The build's log goes to log, which may be
// nil; commands wrote some of it, so it is not safe for a terminal as it is. Where the stream breaks
// the request is made again, which joins the build if it is still running, and the log may repeat.
func (c *Client) BuildTemplate(ctx context.Context, req TemplateRequest, log io.Writer) (Template, error) {
	if log == nil {
		log = io.Discard
	}
	budget := retryBudget{left: c.retryFor}
	for {
		body, err := c.open(ctx, to(routes.BuildTemplate).withJSON(req))
		if err != nil {
			return Template{}, err
		}
		began := time.Now()
		last, broken := followBuild(body, log)
		_ = body.Close()
		switch {
		case last.Template != nil:
			return *last.Template, nil
		case last.Error != nil:
			return Template{}, last.Error
		case budget.wait(ctx, began):
		case ctx.Err() != nil:
			return Template{}, context.Cause(ctx)
		default:
			return Template{}, Errorf(CodeUnavailable, "the build's progress from %s ended early: %v", c.addr, broken)
		}
	}
}

// followBuild reads a stream up to its last event, or says how it broke.
func followBuild(body io.Reader, log io.Writer) (BuildEvent, error) {
	decoder := json.NewDecoder(body)
	for {
		var event BuildEvent
		if err := decoder.Decode(&event); err != nil {
			return BuildEvent{}, err
		}
		if event.Log != "" {
			_, _ = io.WriteString(log, event.Log) // A lost log is no reason to lose the build.
		}
		if event.Template != nil || event.Error != nil {
			return event, nil
		}
	}
}

// Template describes the template of a name, or of name@digest.
func (c *Client) Template(ctx context.Context, ref string) (Template, error) {
	return fetch[Template](ctx, c, to(routes.GetTemplate, ref))
}

// Templates returns the templates whose names start with prefix, from every page of the list.
func (c *Client) Templates(ctx context.Context, prefix string) ([]Template, error) {
	return fetchPages(ctx, c, to(routes.ListTemplates).withQuery(optional("prefix", prefix)), func(page TemplateList) ([]Template, string) {
		return page.Templates, page.Next
	})
}

// DeleteTemplate removes a name, and leaves running leases alone. An unknown name is not_found.
func (c *Client) DeleteTemplate(ctx context.Context, name string) error {
	return c.do(ctx, to(routes.DeleteTemplate, name))
}

// Layer looks a layer up by the digest of its uncompressed tar. not_found means that it has to be put.
func (c *Client) Layer(ctx context.Context, digest string) (Layer, error) {
	return fetch[Layer](ctx, c, to(routes.GetLayer, digest))
}

// PutLayer uploads a tar, plain or in gzip, zstd or bzip2, whose uncompressed bytes have the digest.
// It is repeated as WriteFile is. A layer that no template comes to use is collected after some hours.
func (c *Client) PutLayer(ctx context.Context, digest string, tar io.Reader) (Layer, error) {
	return fetch[Layer](ctx, c, to(routes.PutLayer, digest).withBytes(tar))
}

// EnsureLayer uploads a layer unless the store has it, and reports whether it did. After a dropped
// connection it calls open again.
func (c *Client) EnsureLayer(ctx context.Context, digest string, open func(context.Context) (io.ReadCloser, error)) (Layer, bool, error) {
	budget := retryBudget{left: c.retryFor}
	for {
		layer, err := c.Layer(ctx, digest)
		if CodeOf(err) != CodeNotFound {
			return layer, false, err
		}
		tar, err := open(ctx)
		if err != nil {
			return Layer{}, false, err
		}
		began := time.Now()
		// The wrapper hides Seek, which would start a second round of retries inside this one.
		layer, err = c.PutLayer(ctx, digest, struct{ io.Reader }{tar})
		_ = tar.Close()
		if CodeOf(err) != CodeUnavailable || !budget.wait(ctx, began) {
			return layer, err == nil, err
		}
	}
}

// Prefetch has nodes fetch templates and images that will soon be leased. It does not wait for them.
func (c *Client) Prefetch(ctx context.Context, req PrefetchRequest) (Prefetched, error) {
	return fetch[Prefetched](ctx, c, to(routes.Prefetch).withJSON(req))
}

// Collect removes from the store the blobs that nothing needs, except young ones.
func (c *Client) Collect(ctx context.Context) (Collected, error) {
	return fetch[Collected](ctx, c, to(routes.CollectStore))
}
