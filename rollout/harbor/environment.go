package harbor

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"path/filepath"
	"regexp"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image/build"
)

// Environment is the sandbox of the agent, or of a separate verifier, as it starts.
type Environment struct {
	// WorkDir, if set, takes the place of the image's.
	WorkDir string
	// Env is for every command.
	Env map[string]string
	// Network holds while neither the agent nor the verifier runs.
	Network     Network
	Healthcheck *Healthcheck
	// Files, if set, go into the working directory: the task has a ready image, and files beside it.
	Files *Tree

	needs Resources
	source
}

// source is where a template comes from. If it names an image, dockerfile only starts from that.
type source struct {
	// dir is the context of the build, and digest names its content.
	dir, digest       string
	image, dockerfile string
}

// Harbor has no field that asks for Docker, so such a task is recognised by its image or its start command.
// Every tag of the image "docker" has the daemon, except the "cli" tags.
var (
	fromLine     = regexp.MustCompile(`(?im)^\s*FROM\s+(?:--\S+\s+)*(\S+)`)
	startsDaemon = regexp.MustCompile(`(?im)^\s*(ENTRYPOINT|CMD)\b.*\b(dockerd|dind)\b`)
	daemonImage  = regexp.MustCompile(`\bdind\b|^((.*/)?library/|docker\.io/)?docker([:@]|$)`)
	clientImage  = regexp.MustCompile(`:(.*-)?cli\b`)
)

func (e source) runsDocker() bool {
	var image string
	if stages := fromLine.FindAllStringSubmatch(e.dockerfile, -1); len(stages) > 0 {
		image = stages[len(stages)-1][1]
	}
	return daemonImage.MatchString(image) && !clientImage.MatchString(image) || startsDaemon.MatchString(e.dockerfile)
}

func (e source) dockerfilePath() string { return filepath.Join(e.dir, "Dockerfile") }
func (e source) composePath() string    { return filepath.Join(e.dir, "docker-compose.yaml") }

// read fills in the source from its dir and its image.
func (e *Environment) read() (err error) {
	files, taskDir := Tree{dir: e.dir}, filepath.Dir(e.dir)
	if err := files.checkDir(); err != nil {
		return err
	}
	if exists(e.composePath()) {
		return fmt.Errorf("%s: Docker Compose tasks are not supported, since a sandbox is one container", e.composePath())
	}
	switch {
	case e.image != "":
		if err := api.CheckImage("environment.docker_image", e.image); err != nil {
			return fmt.Errorf("%s: %w", taskDir, err)
		}
		e.dockerfile = "FROM " + e.image + "\n" // so a template of that name can stand in for the image
		if exists(files.dir) && !exists(e.dockerfilePath()) {
			e.Files = &files
		}
	case !exists(e.dockerfilePath()):
		return fmt.Errorf("%s has no environment/Dockerfile, and its %s no environment.docker_image", taskDir, configFile)
	default:
		if e.dockerfile, err = readText(e.dockerfilePath()); err != nil {
			return err
		}
		if err := build.Check(e.dockerfile); err != nil {
			return fmt.Errorf("%s: %w", e.dockerfilePath(), err)
		}
	}
	if e.runsDocker() {
		return fmt.Errorf("%s: Docker-in-Docker tasks are not supported, since no Docker daemon can run in a sandbox", taskDir)
	}
	e.digest, err = files.digest()
	return err
}

// TemplateName is named for the content of the environment, so tasks that have the same one share it.
func (e *Environment) TemplateName() string {
	if e.image != "" {
		return "harbor/" + digestOf("image", e.image)
	}
	return "harbor/" + digestOf("dockerfile", e.digest)
}

// Template returns the environment's template, and builds it if the cluster lacks it. Only then is log written to.
func (e *Environment) Template(ctx context.Context, client *api.Client, log io.Writer) (api.Template, error) {
	req := api.TemplateRequest{
		Name: e.TemplateName(), Dockerfile: &api.Dockerfile{Text: e.dockerfile},
		Shell: []string{"bash", "-c"}, // Harbor's, whatever the image's SHELL
	}
	template, err := client.Template(ctx, req.Name)
	if api.CodeOf(err) != api.CodeNotFound {
		return template, err
	}
	if e.image == "" {
		if req.Dockerfile.Context, err = e.uploadContext(ctx, client); err != nil {
			return api.Template{}, err
		}
	}
	return client.BuildTemplate(ctx, req, log)
}

func (e *Environment) uploadContext(ctx context.Context, client *api.Client) (digest string, err error) {
	write := func(w io.Writer) error { return build.WriteContext(w, e.dir, e.dockerfilePath()) }
	hash := sha256.New()
	if err := write(hash); err != nil {
		return "", api.Errorf(api.CodeInvalid, "%v", err)
	}
	digest = fmt.Sprintf("sha256:%x", hash.Sum(nil))
	_, _, err = client.EnsureLayer(ctx, digest, func(context.Context) (io.ReadCloser, error) {
		r, w := io.Pipe()
		go func() { w.CloseWithError(write(w)) }() // ends when r is closed
		return r, nil
	})
	return digest, err
}
