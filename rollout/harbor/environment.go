package harbor

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image/build"
)

// environment is where a task's template comes from. If the task names an image, dockerfile only starts from that.
type environment struct {
	image, dockerfile string
	digest            string
}

// Harbor has no field that asks for Docker, so such a task is recognised by its image or its start command.
// Every tag of the image "docker" has the daemon, except the "cli" tags.
var (
	fromLine     = regexp.MustCompile(`(?im)^\s*FROM\s+(?:--\S+\s+)*(\S+)`)
	startsDaemon = regexp.MustCompile(`(?im)^\s*(ENTRYPOINT|CMD)\b.*\b(dockerd|dind)\b`)
	daemonImage  = regexp.MustCompile(`\bdind\b|^((.*/)?library/|docker\.io/)?docker([:@]|$)`)
	clientImage  = regexp.MustCompile(`:(.*-)?cli\b`)
)

func (e environment) runsDocker() bool {
	var image string
	if stages := fromLine.FindAllStringSubmatch(e.dockerfile, -1); len(stages) > 0 {
		image = stages[len(stages)-1][1]
	}
	return daemonImage.MatchString(image) && !clientImage.MatchString(image) || startsDaemon.MatchString(e.dockerfile)
}

func (t *Task) contextDir() string     { return filepath.Join(t.dir, "environment") }
func (t *Task) dockerfilePath() string { return filepath.Join(t.contextDir(), "Dockerfile") }

func (t *Task) readEnvironment() (err error) {
	files := Tree{dir: t.contextDir()}
	if info, err := os.Lstat(files.dir); err == nil && !info.IsDir() {
		return fmt.Errorf("%s must be a directory, not a link or a file", files.dir)
	}
	if path := filepath.Join(files.dir, "docker-compose.yaml"); exists(path) {
		return fmt.Errorf("%s: Docker Compose tasks are not supported, since a sandbox is one container", path)
	}
	switch {
	case t.image != "":
		if err := api.CheckImage("environment.docker_image", t.image); err != nil {
			return fmt.Errorf("%s: %w", filepath.Join(t.dir, configFile), err)
		}
		t.dockerfile = "FROM " + t.image + "\n" // so a template of that name can stand in for the image
		if exists(files.dir) && !exists(t.dockerfilePath()) {
			t.Files = &files
		}
	case !exists(t.dockerfilePath()):
		return fmt.Errorf("%s has no environment/Dockerfile, and its %s no environment.docker_image", t.dir, configFile)
	default:
		if t.dockerfile, err = readText(t.dockerfilePath()); err != nil {
			return err
		}
		if err := build.Check(t.dockerfile); err != nil {
			return fmt.Errorf("%s: %w", t.dockerfilePath(), err)
		}
	}
	if t.runsDocker() {
		return fmt.Errorf("%s: Docker-in-Docker tasks are not supported, since no Docker daemon can run in a sandbox", t.dir)
	}
	t.digest, err = files.digest()
	return err
}

// TemplateName is named for the content of the environment, so tasks that have the same one share it.
func (t *Task) TemplateName() string {
	if t.image != "" {
		return "harbor/" + digestOf("image", t.image)
	}
	return "harbor/" + digestOf("dockerfile", t.digest)
}

// Template returns the task's template, and builds it if the cluster lacks it. Only then is log written to.
func (t *Task) Template(ctx context.Context, client *api.Client, log io.Writer) (api.Template, error) {
	req := api.TemplateRequest{
		Name: t.TemplateName(), Dockerfile: &api.Dockerfile{Text: t.dockerfile},
		Shell: []string{"bash", "-c"}, // Harbor's, whatever the image's SHELL
	}
	template, err := client.Template(ctx, req.Name)
	if api.CodeOf(err) != api.CodeNotFound {
		return template, err
	}
	if t.image == "" {
		if req.Dockerfile.Context, err = t.uploadContext(ctx, client); err != nil {
			return api.Template{}, err
		}
	}
	return client.BuildTemplate(ctx, req, log)
}

func (t *Task) uploadContext(ctx context.Context, client *api.Client) (digest string, err error) {
	write := func(w io.Writer) error { return build.WriteContext(w, t.contextDir(), t.dockerfilePath()) }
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
