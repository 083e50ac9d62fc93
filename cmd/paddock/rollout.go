package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/console"
	"github.com/paddock-rl/paddock/internal/leaseio"
	"github.com/paddock-rl/paddock/rollout"
)

func newRolloutCommand() *cobra.Command {
	config := rollout.Config{Annotate: true}
	var repeat int
	var table bool
	var input rolloutInput
	cmd := &cobra.Command{
		Use:   "rollout (TASKS.jsonl | DIR) --out RESULTS.jsonl",
		Short: "Run a batch of episodes and grade them",
		Long: `Rollout runs every task in a sandbox of its own, grades it, and appends a line to the results.
Run it again with the same --out to go on where it stopped. TASKS.jsonl may be - for stdin.

A task is one line of JSON:

  {"id": "greet", "steps": ["echo hi > /tmp/a"], "verify": "grep -q hi /tmp/a"}

DIR is a task directory in Harbor's format, or holds some. Their step is the task's own solution.
A line can name such a directory too, and bring steps of its own:

  {"id": "try-1", "harbor": "tasks/greet", "steps": ["echo hi > /tmp/a"]}

It exits 1 if an episode is unfinished, an invalid_task or a platform_fault, and 0 otherwise.`,
		Args: cobra.MatchAll(wantArgs(1, 1), func(cmd *cobra.Command, _ []string) error {
			config.CompareSamples = cmd.Flags().Changed("repeat")
			switch {
			case config.CompareSamples && cmd.Flags().Changed("samples"):
				return errors.New("give --repeat or --samples, not both: --repeat N is --samples N with a comparison of the rewards")
			case config.CompareSamples && repeat < 2:
				return errors.New("--repeat must be at least 2")
			case config.Out == "" || config.Out == "-":
				return errors.New("--out must name the file for the results")
			case config.Samples < 1:
				return errors.New("--samples must be at least 1")
			case config.Parallel < 0 || config.Retries < 0:
				return errors.New("--parallel and --retries must not be negative")
			case input.agent != string(rollout.AgentOracle) && input.agent != string(rollout.AgentNop):
				return fmt.Errorf("--agent must be oracle or nop, not %q; `harbor run` has the others", input.agent)
			}
			return checkPoolFlags(config.Pool, config.Pools)
		}),
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) (err error) {
			config.Client, config.Samples = client, max(config.Samples, repeat)
			if config.Tasks, err = input.load(cmd, args[0]); err != nil {
				return err
			}
			return runRollout(cmd, config, table)
		}),
	}
	flags := cmd.Flags()
	flags.StringVarP(&config.Out, "out", "o", "", "the file for the results")
	flags.IntVar(&config.Parallel, "parallel", 0, "episodes at once (default: the slots of the tasks' pools)")
	flags.IntVar(&config.Samples, "samples", 1, "episodes for each task")
	flags.IntVar(&repeat, "repeat", 0, "run each task this many times, and name those whose reward is not stable")
	flags.IntVar(&config.Retries, "retries", 3, "new attempts at an episode after a fault of the platform")
	flags.BoolVar(&config.VerifyInFork, "verify-in-fork", false, "grade every task in a copy of its sandbox")
	flags.BoolVar(&config.VerifyEachStep, "verify-each-step", false, "take a reward after every step as well, each in a copy")
	flags.BoolVar(&config.KeepFailed, "keep-failed", false, "keep a snapshot of each episode that scores 0, for a day")
	flags.BoolVar(&table, "table", false, "list every episode before the summary")
	flags.StringVar(&input.agent, "agent", string(rollout.AgentOracle), "for DIR: oracle runs each task's solution, and nop nothing")
	flags.StringSliceVar(&config.Pools, "pools", nil, "each Harbor task gets the smallest of these pools that has its resources (default: --pool)")
	flags.BoolVar(&config.BestEffort, "best-effort", false, "run a Harbor task even if its pool lacks its resources or its network")
	flags.StringSliceVar(&input.passEnv, "pass-env", nil, "a variable of your environment that Harbor tasks may read as ${NAME} (repeatable)")
	addPoolFlag(cmd, &config.Pool, `the pool for tasks that name none (default: the one with the tenant's name)`)
	return cmd
}

// rolloutInput holds the flags that say how tasks are read.
type rolloutInput struct {
	agent   string
	passEnv []string
}

func (in rolloutInput) load(cmd *cobra.Command, path string) ([]rollout.Task, error) {
	// A data set is somebody else's, and must not be able to read the user's tokens.
	source := rollout.Source{Dir: filepath.Dir(path), LookupEnv: func(name string) (string, bool) {
		if !slices.Contains(in.passEnv, name) {
			return "", false
		}
		return os.LookupEnv(name)
	}}
	switch info, err := os.Stat(path); {
	case path != "-" && err != nil: // ReadInput reports it.
	case path != "-" && info.IsDir():
		source.Dir = path
		return console.Interruptible(cmd.Context(), func() ([]rollout.Task, error) { return source.ReadDirs(rollout.Agent(in.agent)) })
	case filepath.Base(path) == "task.toml":
		return nil, fmt.Errorf("give the task's directory, %s, and not its task.toml", source.Dir)
	case cmd.Flags().Changed("agent"):
		return nil, errors.New("--agent is for a directory of Harbor tasks: the lines of a file have their own steps")
	}
	return console.ReadInput(cmd.Context(), path, source.ReadTasks)
}

func runRollout(cmd *cobra.Command, config rollout.Config, table bool) error {
	display := newProgressDisplay(os.Stderr)
	config.Observe = display.update
	summary, err := rollout.Run(cmd.Context(), config)
	display.close()
	if summary == nil {
		return err
	}
	if table && !wantJSON(cmd) {
		err = errors.Join(err, printOutcomes(cmd, summary, config.Samples))
	}
	printErr := printValue(cmd, summary, summaryRows(summary, config.Out))
	switch {
	case errors.Is(err, context.Canceled):
		cmd.PrintErrln("paddock: interrupted; run the same command again to go on")
		return exitStatus(exitFailed)
	case err != nil || printErr != nil:
		return errors.Join(err, printErr)
	case !summary.Complete():
		return fmt.Errorf("%d of %d episodes were not played out (invalid_task or platform_fault); the same command tries them again",
			summary.Statuses[rollout.StatusInvalidTask]+summary.Statuses[rollout.StatusPlatformFault], summary.Episodes)
	}
	return nil
}

func printOutcomes(cmd *cobra.Command, summary *rollout.Summary, samples int) error {
	rows := [][]string{{"TASK", "STATUS", "REWARD", "TIME"}}
	if summary.Kept > 0 {
		rows[0] = append(rows[0], "SNAPSHOT")
	}
	for _, o := range summary.Outcomes {
		name := o.Name()
		if samples > 1 {
			name += fmt.Sprintf(" #%d", o.Sample)
		}
		row := []string{name, string(o.Status), formatReward(o.Reward), console.Millis(o.DurationMS), o.Snapshot}
		rows = append(rows, row[:len(rows[0])])
	}
	if err := printTable(cmd.OutOrStdout(), rows); err != nil {
		return err
	}
	_, err := fmt.Fprintln(cmd.OutOrStdout())
	return err
}

func summaryRows(s *rollout.Summary, out string) [][]string {
	rows := [][]string{{"episodes", strconv.Itoa(s.Episodes)}}
	for _, status := range rollout.Statuses {
		rows = appendCount(rows, "  "+string(status), s.Statuses[status])
	}
	rows = appendCount(rows, "  unfinished", s.Unfinished)
	if s.Statuses[rollout.StatusRewardOutOfRange] > 0 {
		rows = append(rows, []string{"rewards out of range", "scored 0; if the verifiers mean them, give the tasks a reward_range"})
	}
	if s.SetAside > 0 {
		rows = append(rows, []string{"with changes set aside", fmt.Sprintf("%d; see set_aside in the results", s.SetAside)})
	}
	rows = appendCount(rows, "from earlier runs", s.Resumed)
	rows = appendCount(rows, "retries", s.Retries)
	for _, o := range slices.Backward(s.Outcomes) {
		if o.Snapshot != "" {
			rows = append(rows, []string{"failures kept", fmt.Sprintf("%d; look at %s with: paddock shell --snapshot %s", s.Kept, o.Name(), o.Snapshot)})
			break
		}
	}
	if s.NotKept > 0 {
		rows = append(rows, []string{"failures not kept", fmt.Sprintf("%d; see snapshot_error in the results", s.NotKept)})
	}
	rows = append(rows, stabilityRows(s.Stability)...)
	spread := func(s rollout.Spread) string {
		return fmt.Sprintf("median %s, p95 %s, max %s", console.Millis(s.Median), console.Millis(s.P95), console.Millis(s.Max))
	}
	return append(rows,
		[]string{"mean reward", fmt.Sprintf("%s over %d", formatReward(s.MeanReward), s.Rewarded)},
		[]string{"episode time", spread(s.DurationMS)},
		[]string{"wait for a lease", spread(s.WaitMS)},
		[]string{"elapsed", console.Millis(s.ElapsedMS)},
		[]string{"results", out},
	)
}

func stabilityRows(s *rollout.Stability) [][]string {
	if s == nil {
		return nil
	}
	rows := [][]string{{"stable tasks", strconv.Itoa(s.Stable)}}
	rows = appendCount(rows, "too few episodes to tell", s.Unknown)
	rows = append(rows, []string{"unstable tasks", strconv.Itoa(len(s.Unstable))})
	for _, task := range s.Unstable {
		var rewards []string
		for _, reward := range task.Rewards {
			text := "null"
			if reward != nil { // in full, or two that differ could look the same
				text = strconv.FormatFloat(*reward, 'g', -1, 64)
			}
			rewards = append(rewards, text)
		}
		rows = append(rows, []string{"  " + task.ID.String(), strings.Join(rewards, " ") + "; find the step with: paddock replay " + task.Leases[0]})
	}
	return rows
}

func formatReward(reward *float64) string {
	if reward == nil {
		return "null"
	}
	return strconv.FormatFloat(*reward, 'g', 4, 64)
}

const (
	redrawEvery = 200 * time.Millisecond
	eraseLine   = "\r\x1b[K"
)

// progressDisplay shows a rollout's progress. A terminal gets one live line, under a line for
// each episode that needs attention; a log gets a line for every episode.
type progressDisplay struct {
	out     *os.File
	live    bool
	began   time.Time
	stop    chan struct{}
	redraws sync.WaitGroup

	mu     sync.Mutex
	latest rollout.Progress
	// finished counts this run's results, and rewarded and sum those of them with a reward.
	finished, rewarded int
	sum                float64
}

func newProgressDisplay(out *os.File) *progressDisplay {
	d := &progressDisplay{out: out, began: time.Now(), stop: make(chan struct{})}
	d.live = term.IsTerminal(int(out.Fd())) && os.Getenv("TERM") != "dumb"
	if d.live {
		d.redraws.Go(d.redraw)
	}
	return d
}

func (d *progressDisplay) update(p rollout.Progress) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.latest = p
	if p.Notice != "" {
		d.print(p.Notice)
	}
	o := p.Finished
	if o == nil {
		return
	}
	d.finished++
	if o.Reward != nil {
		d.rewarded++
		d.sum += *o.Reward
	}
	line := fmt.Sprintf("[%d/%d] %s #%d: %s, reward %s, %s", p.Done, p.Total, o.Name(), o.Sample, o.Status, formatReward(o.Reward), console.Millis(o.DurationMS))
	if o.Error != nil {
		d.print(line + ": " + *o.Error)
	} else if !d.live {
		d.print(line)
	}
}

// print needs d.mu held.
func (d *progressDisplay) print(line string) {
	if d.live {
		fmt.Fprint(d.out, eraseLine)
	}
	fmt.Fprintln(d.out, console.OneLine(line))
}

func (d *progressDisplay) redraw() {
	ticker := time.NewTicker(redrawEvery)
	defer ticker.Stop()
	for {
		select {
		case <-d.stop:
			fmt.Fprint(d.out, eraseLine)
			return
		case <-ticker.C:
		}
		d.mu.Lock()
		if d.latest.Total > 0 {
			// A line that wrapped could not be erased.
			fmt.Fprintf(d.out, "%s%.*s", eraseLine, int(leaseio.TerminalSize(int(d.out.Fd())).Cols)-1, d.status())
		}
		d.mu.Unlock()
	}
}

// status needs d.mu held.
func (d *progressDisplay) status() string {
	p, elapsed := d.latest, time.Since(d.began)
	line := fmt.Sprintf("%d/%d done, %d running, %d waiting", p.Done, p.Total, p.Running, p.Waiting)
	if d.rewarded > 0 {
		line += ", mean reward " + formatReward(new(d.sum/float64(d.rewarded)))
	}
	line += ", " + elapsed.Round(time.Second).String()
	if d.finished > 0 {
		left := elapsed / time.Duration(d.finished) * time.Duration(p.Total-p.Done)
		line += fmt.Sprintf(", about %s left", left.Round(time.Second))
	}
	return line
}

func (d *progressDisplay) close() {
	close(d.stop)
	d.redraws.Wait()
}
