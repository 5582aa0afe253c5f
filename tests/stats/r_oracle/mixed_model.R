# Writes mixed_model_{data,tests,coefficients}.tsv: Kenward-Roger tests on unequal clusters. Run in this directory,
# with lme4 1.1.31 and pbkrtest 0.5.2.
suppressMessages({library(lme4); library(pbkrtest); library(splines)})
set.seed(1)
donor <- rep(1:24, c(1, 2, 3, 4, 5, 1, 2, 3, 4, 2, 2, 6, 1, 3, 4, 4, 3, 5, 2, 3, 4, 5, 3, 2))
n <- length(donor)
data <- data.frame(donor, condition = c("a", "b")[donor %% 2 + 1], stage = c("i", "ii", "iii")[donor %% 3 + 1],
                   day = round(runif(n, 0, 30), 1), age = round(rnorm(24, 50, 10))[donor], dose = sample(1:4, n, TRUE))
data$y <- round(1.2 * rnorm(24)[donor] + rnorm(n) + (data$condition == "b") * (0.5 + 0.04 * data$day), 3)
control <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-12))
fit <- function(terms) lmer(reformulate(c(terms, "(1 | donor)"), "y"), data, control = control)

# Each term is tested beside the terms that do not contain it.
formulas <- c("condition * day + age", "stage * day", "condition * bs(day, df=4)", "stage + dose")
tests <- do.call(rbind, lapply(formulas, function(formula) {
  parsed <- terms(reformulate(formula))
  labels <- attr(parsed, "term.labels")
  uses <- attr(parsed, "factors") > 0
  do.call(rbind, lapply(seq_along(labels), function(index) {
    others <- labels[!apply(uses[uses[, index], , drop = FALSE], 2, all)]
    result <- KRmodcomp(fit(c(others, labels[index])), fit(others))$stats
    data.frame(formula, term = gsub(" = ", "=", labels[index]), f = result$Fstat, df = result$ddf, p_value = result$p.value)
  }))
}))

model <- fit("condition * day + age")
estimate <- fixef(model)
df <- sapply(seq_along(estimate), function(index) get_Lb_ddf(model, t(diag(length(estimate))[, index])))
margin <- qt(0.975, df) * sqrt(diag(as.matrix(vcovAdj(model))))
coefficients <- data.frame(term = names(estimate), estimate, lower = estimate - margin, upper = estimate + margin)[-1, ]

for (name in c("data", "tests", "coefficients"))
  write.table(get(name), paste0("mixed_model_", name, ".tsv"), sep = "\t", quote = FALSE, row.names = FALSE)
